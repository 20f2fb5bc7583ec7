package cluster

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math/big"
	"net"
	"os"
	"strings"
	"time"
)

const (
	dialTimeout      = 2 * time.Second
	handshakeTimeout = 20 * time.Second
)

// Hello is an agent's first word, and Welcome the answer. They are JSON, so that any two versions can
// tell that they differ. After them the agent serves net/rpc.
type Hello struct {
	Version string `json:"version"`
	// Instance tells a process that dials again from one that takes its place.
	Instance string `json:"instance"`
	Node     string `json:"node"`
	Index    int    `json:"index"`
	Size     int    `json:"size"`
	// Step names the start of the launcher that it belongs to, and Attempt is that of an inner agent.
	Step    string `json:"step"`
	Attempt int    `json:"attempt"`
	// GPUs is its CUDA_VISIBLE_DEVICES.
	GPUs string `json:"gpus"`
	// Process is the agent's own, and From is the address of its end of this connection.
	Process Process `json:"process"`
	From    string  `json:"from"`
}

// Welcome answers Hello.
type Welcome struct {
	Refusal string `json:"refusal"`
	// Over means that the agent's attempt has ended without it.
	Over bool `json:"over"`
	// Process is the leader's own. Direct means that the leader sees the agent at Hello.From.
	Process Process `json:"process"`
	Direct  bool    `json:"direct"`
}

// credentials makes both ends prove that they know the secret: it is the seed of the one key that they accept.
func credentials(secret string) *tls.Config {
	seed := sha256.Sum256([]byte("stepwatch cluster key\x00" + secret))
	key := ed25519.NewKeyFromSeed(seed[:])
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth: tls.RequireAnyClientCert, SessionTicketsDisabled: true,
		InsecureSkipVerify: true, // there is no authority or name to verify, only the key
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !key.Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey) {
				return errors.New("it has another job's secret")
			}
			return nil
		},
	}
}

func send(conn net.Conn, value any) error {
	data, _ := json.Marshal(value)
	_, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(data))), data...))
	return err
}

func receive(conn net.Conn, value any) error {
	var size uint16
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return err
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(conn, data); err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// greet dials one address of a leader.
func greet(ctx context.Context, address, secret string, hello Hello) (conn net.Conn, welcome Welcome, err error) {
	network := "tcp"
	if strings.HasPrefix(address, "@") {
		network = "unix"
	}
	if conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, address); err != nil {
		return nil, welcome, err
	}
	hello.From = conn.LocalAddr().String()
	conn = tls.Client(conn, credentials(secret))
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	if err = send(conn, hello); err == nil {
		err = receive(conn, &welcome)
	}
	if err != nil {
		conn.Close()
		return nil, welcome, err
	}
	return conn, welcome, conn.SetDeadline(time.Time{})
}

// ownAddresses lists the ways to a port of ours. Which network the nodes share is for the dialler to find out.
func ownAddresses(port string) []string {
	host, _ := os.Hostname()
	addresses := []string{net.JoinHostPort(host, port)}
	all, _ := net.InterfaceAddrs()
	for _, address := range all {
		if ip, ok := address.(*net.IPNet); ok && ip.IP.IsGlobalUnicast() {
			addresses = append(addresses, net.JoinHostPort(ip.IP.String(), port))
		}
	}
	return addresses
}
