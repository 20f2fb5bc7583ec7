package stacks

import (
	"slices"
	"testing"
)

func TestConnectionOutOfTheJobIsKeptAmongManyBusierOnes(t *testing.T) {
	outside := Connection{Peer: "192.0.2.1:6379"}
	all := append(slices.Repeat([]Connection{{PeerPID: 7}}, 100), outside)
	kept := firstConnections(all)
	if len(kept) != maxConnectionsPerProcess || !slices.Contains(kept, outside) {
		t.Errorf("%d connections are kept: %v", len(kept), kept)
	}
}
