// Package transport carries the calls of a node.Service from a leader to an agent, over TLS.
//
// The agent dials (dial.go) and the leader accepts (accept.go). Both prove that they know the job's secret (tls.go),
// and exchange Hello and Welcome (handshake.go). Then the roles turn round: the leader makes net/rpc calls through a
// Client, and the agent answers them with Serve. The package decides nothing. In particular it reports only how a
// connection has ended, and leaves the conclusions to package membership.
package transport

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"time"
)

// handshakeTimeout bounds TLS's handshake together with Hello and Welcome.
const handshakeTimeout = 20 * time.Second

// Hello is an agent's first message. Hello and Welcome are JSON with keys that never change, so that any two versions
// of stepwatch can tell that they differ.
type Hello struct {
	Version string `json:"version"`
	// Instance tells a process that dials again from another process that claims the same index.
	Instance string `json:"instance"`
	Node     string `json:"node"`
	// Index is the agent's number among the Size that were started together.
	Index int `json:"index"`
	Size  int `json:"size"`
	// SlurmStep tells the agents of one srun or mpirun from those of another.
	SlurmStep string `json:"step"`
	// Attempt is the attempt for which an inner agent was started. It is 0 for a peer.
	Attempt int `json:"attempt"`
	// GPUs is the agent's CUDA_VISIBLE_DEVICES.
	GPUs string `json:"gpus"`
	// Process is the agent's process. Dial fills it in.
	Process Process `json:"process"`
	// From is the address of the agent's end of the connection. Dial fills it in.
	From string `json:"from"`
}

// Welcome is the leader's answer to Hello.
type Welcome struct {
	// Refusal says why the agent may not join. It is empty if the agent is admitted.
	Refusal string `json:"refusal"`
	// AttemptOver means that the agent's attempt has ended without the agent.
	AttemptOver bool `json:"over"`
	// Process is the leader's process.
	Process Process `json:"process"`
	// Direct means that the leader sees the agent at Hello.From, so no proxy lies between the two.
	Direct bool `json:"direct"`
}

// writeMessage sends a message of the handshake: its length in two bytes, and then its JSON.
func writeMessage(w io.Writer, message any) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	length := binary.BigEndian.AppendUint16(nil, uint16(len(data)))
	_, err = w.Write(append(length, data...))
	return err
}

func readMessage(r io.Reader, message any) error {
	var length uint16
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return err
	}
	data := make([]byte, length)
	if _, err := io.ReadFull(r, data); err != nil {
		return err
	}
	return json.Unmarshal(data, message)
}
