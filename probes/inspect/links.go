package inspect

import (
	"context"
	"fmt"

	"stepwatch/internal/proc"
	"stepwatch/probes"
	"stepwatch/probes/host"
)

// Links is the state of what connects the GPUs to each other and to other nodes.
type Links struct {
	Routing []probes.Finding
	Ports   host.Ports
}

// hostRequest asks for the settings of some processes if it names any, and otherwise for the Links of some GPUs.
type hostRequest struct {
	Buses    []string
	Settings []settingsRequest
}

// ReadLinks reads the links of the GPUs at these PCI addresses. It starts no child on a node that has no links.
func ReadLinks(ctx context.Context, buses []string) (Links, error) {
	if len(buses) < 2 && !host.Root("").HasPorts() {
		return Links{}, nil
	}
	replies, err := callChild[Links](ctx, proc.Helper{Name: hostRole}, hostRequest{Buses: buses})
	if len(replies) == 0 {
		return Links{}, fmt.Errorf("cannot read the node's links: %w", err)
	}
	return replies[0], nil
}

// hostMain is the child's half of ReadLinks and of Inspector.Settings.
func hostMain() error {
	request, err := readRequest[hostRequest]()
	if err != nil {
		return err
	}
	if len(request.Settings) > 0 {
		return writeReply(readSettings(request.Settings))
	}
	var root host.Root
	return writeReply(Links{Routing: root.CheckRouting(request.Buses), Ports: root.Ports()})
}
