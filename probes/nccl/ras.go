// Package nccl knows what NCCL does in a job. It reads NCCL's settings, which say which links the job can
// use. And it asks NCCL's status service (RAS) how many collectives each rank has launched, which covers
// programs that have no flight recorder, and needs the JSON of NCCL 2.28.7 or later.
package nccl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"
)

// Where NCCL listens.
const (
	AddressVariable = "NCCL_RAS_ADDR"
	DefaultAddress  = "localhost:28028"
)

const (
	timeout   = 2 * time.Second
	maxAnswer = 16 << 20
)

// PrivateAddress gives a job a port of its own, unless the user has chosen one, since the default
// belongs to whichever job on the node came first. NCCL runs on without the service if the port is taken.
func PrivateAddress(environ []string) (with []string, address string) {
	if i := slices.IndexFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, AddressVariable+"=") }); i >= 0 {
		return environ, strings.TrimPrefix(environ[i], AddressVariable+"=")
	}
	// Below the ports that people choose for their jobs, and those that the kernel hands out.
	address = fmt.Sprintf("localhost:%d", 24000+rand.N(4000))
	return append(environ, AddressVariable+"="+address), address
}

// Ask returns the communicators that the service at address knows, or none if anything fails.
func Ask(ctx context.Context, address string) []Communicator {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	_, _ = io.WriteString(conn, "TIMEOUT 1\nSET FORMAT json\nVERBOSE STATUS\n")
	text, _ := io.ReadAll(io.LimitReader(conn, maxAnswer))
	return parse(text)
}

// parse reads the status, which follows an "OK" for each setting.
func parse(text []byte) (communicators []Communicator) {
	var status struct {
		Communicators []struct {
			Hash  string `json:"hash"`
			Ranks []struct {
				PID    int              `json:"pid"`
				Counts map[string]int64 `json:"collective_counts"`
			} `json:"ranks"`
		} `json:"communicators"`
	}
	if start := bytes.IndexByte(text, '{'); start < 0 || json.NewDecoder(bytes.NewReader(text[start:])).Decode(&status) != nil {
		return nil
	}
	for _, c := range status.Communicators {
		counts := map[int]map[string]int64{}
		for _, rank := range c.Ranks {
			counts[rank.PID] = rank.Counts
		}
		communicators = append(communicators, Communicator{ID: c.Hash, Counts: counts})
	}
	return communicators
}

// Communicator is NCCL's own count of the collectives that each process has launched, by pid and name.
type Communicator struct {
	ID     string                   `json:"id"`
	Counts map[int]map[string]int64 `json:"counts"`
}
