package diagnose

import (
	"fmt"
	"strings"

	"stepwatch/internal/optional"
)

// defaultGroup is PyTorch's name for the process group of all ranks.
const defaultGroup = "0"

// Operation is a collective, a send or a receive that has not finished.
type Operation struct {
	// Group names the process group, and Members are that group's ranks.
	Group   string  `json:"group"`
	Members RankSet `json:"members"`
	Name    string  `json:"operation"`
	// Number is the operation's sequence number within its group.
	Number int64 `json:"number"`
	// P2P marks a send or a receive.
	P2P bool `json:"p2p"`
	// Peer is the rank in the whole job with which a send or a receive is made. It is missing if that rank is unknown,
	// and for a receive from any rank.
	Peer optional.Value[int] `json:"peer,omitzero"`
	// Sizes describes the operation's input tensors, as in "float32[4, 16]". It is empty if they are unknown.
	Sizes string `json:"sizes,omitempty"`
	// Thread is the kernel's id of the thread that has issued the operation, or 0 if that is unknown. It is also 0 for
	// a send or a receive if the rank has posted others that are not listed.
	Thread int `json:"thread,omitempty"`
}

// String names the operation as a summary does, as in "all_reduce #7 of group 2".
func (op Operation) String() string {
	switch {
	case op.P2P && !op.Peer.Set:
		return op.Name
	case op.isSend():
		return fmt.Sprintf("%s to rank %d", op.Name, op.Peer.Value)
	case op.P2P:
		return fmt.Sprintf("%s from rank %d", op.Name, op.Peer.Value)
	case op.Group == defaultGroup:
		return fmt.Sprintf("%s #%d", op.Name, op.Number)
	}
	return fmt.Sprintf("%s #%d of group %s", op.Name, op.Number, op.Group)
}

func (op Operation) isSend() bool { return op.P2P && strings.Contains(op.Name, "send") }
