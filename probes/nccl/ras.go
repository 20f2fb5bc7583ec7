// Package nccl reads what NCCL does in a job.
//
// settings.go and ports.go interpret NCCL's variables, which say which links the job can use. ras.go asks NCCL's status
// service (RAS) how many collectives each rank has launched. Those counts cover programs that have no flight recorder,
// and need the JSON format of NCCL 2.28.7 or later.
package nccl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"stepwatch/internal/envlist"
)

const (
	// AddressVariable tells NCCL where its status service is to listen.
	AddressVariable = "NCCL_RAS_ADDR"
	// DefaultAddress is where the service listens if that variable is not set.
	DefaultAddress = "localhost:28028"
)

const (
	queryTimeout  = 2 * time.Second
	maxAnswerSize = 16 << 20

	// The private ports lie below the ports that people choose for their jobs, and those that the kernel hands out.
	firstPrivatePort = 24000
	privatePorts     = 4000
)

// Communicator is one of NCCL's groups of ranks.
type Communicator struct {
	// ID is NCCL's hash of the communicator, which is the same in all its ranks.
	ID string `json:"id"`
	// Members has the ranks on all hosts, since the service of any one process answers for the whole job.
	Members []Member `json:"members,omitempty"`
	// Counts is set in place of Members in the evidence of earlier versions. It has Member.Counts by the pids of the
	// node that has asked.
	Counts map[int]map[string]int64 `json:"counts"`
}

// Member is one rank of a communicator.
type Member struct {
	// Address is the IP address of the rank's host.
	Address string `json:"address"`
	PID     int    `json:"pid"`
	// Counts says how many collectives the rank has launched, by a name such as "AllReduce".
	Counts map[string]int64 `json:"counts"`
}

// HostAddresses lists the IP addresses by which the status service may know this host.
func HostAddresses() []string {
	interfaces, _ := net.InterfaceAddrs()
	var addresses []string
	for _, address := range interfaces {
		if network, isIP := address.(*net.IPNet); isIP {
			addresses = append(addresses, network.IP.String())
		}
	}
	return addresses
}

// PrivateAddress gives a job's status service a port of its own, unless the user has chosen an address. The default
// port belongs to whichever job on the node came first. If the new port is taken, NCCL runs on without the service.
func PrivateAddress(environ []string) (jobEnviron []string, address string) {
	if chosen, isSet := envlist.Lookup(environ, AddressVariable); isSet {
		return environ, chosen
	}
	address = fmt.Sprintf("localhost:%d", firstPrivatePort+rand.N(privatePorts))
	return append(environ, AddressVariable+"="+address), address
}

// Ask returns the communicators that the status service at address knows, or none if anything fails.
func Ask(ctx context.Context, address string) []Communicator {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	_, _ = io.WriteString(conn, "TIMEOUT 1\nSET FORMAT json\nVERBOSE STATUS\n")
	text, _ := io.ReadAll(io.LimitReader(conn, maxAnswerSize))
	return parseStatus(text)
}

// parseStatus reads the JSON in the service's answer. An "OK" for each setting comes before the JSON.
func parseStatus(text []byte) (communicators []Communicator) {
	var status struct {
		Communicators []struct {
			Hash  string `json:"hash"`
			Ranks []struct {
				Host   string           `json:"host"`
				PID    int              `json:"pid"`
				Counts map[string]int64 `json:"collective_counts"`
			} `json:"ranks"`
		} `json:"communicators"`
	}
	start := bytes.IndexByte(text, '{')
	if start < 0 {
		return nil
	}
	if err := json.NewDecoder(bytes.NewReader(text[start:])).Decode(&status); err != nil {
		return nil
	}
	for _, communicator := range status.Communicators {
		var members []Member
		for _, rank := range communicator.Ranks {
			members = append(members, Member{Address: rank.Host, PID: rank.PID, Counts: rank.Counts})
		}
		communicators = append(communicators, Communicator{ID: communicator.Hash, Members: members})
	}
	return communicators
}
