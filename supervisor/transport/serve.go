package transport

import (
	"context"
	"errors"
	"net/rpc"

	"stepwatch/diagnose"
	"stepwatch/internal/guard"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// handlerName is the name under which net/rpc knows the handler.
const handlerName = "Node"

var errPanicked = errors.New("stepwatch has failed to answer")

// Serve answers the leader's calls until the connection breaks or ctx ends. It calls onStatus with each status that it
// is about to send. Serve does not wait for calls that are still running, because a slow probe would keep the agent
// from dialling again.
func Serve(ctx context.Context, conn *Conn, service node.Service, onStatus func(node.Status)) {
	calls := &handler{ctx: context.WithoutCancel(ctx), service: service, onStatus: onStatus}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	server := rpc.NewServer()
	// Registering fails only for a type that has no suitable method.
	_ = server.RegisterName(handlerName, calls)
	go func() {
		defer cancel()
		server.ServeConn(conn)
	}()
	select {
	case <-conn.broken:
	case <-ctx.Done():
	}
	go conn.Close()
}

// handler gives the methods of a node.Service the form that net/rpc needs.
type handler struct {
	// ctx never ends, because the leader keeps the deadline. A call that was cancelled here as its connection broke
	// could still send its error, and the leader would take that error for a refusal and not repeat the call.
	ctx      context.Context
	service  node.Service
	onStatus func(node.Status)
}

// guarded turns a panic in a call into a warning and an error. net/rpc would let the panic end the agent, and with the
// agent the job on this node.
func guarded(work func() error) error {
	err := errPanicked
	guard.Run("answering the leader", func() { err = work() })
	return err
}

// storeReply is like guarded, for a call that has a result.
func storeReply[Reply any](reply *Reply, work func() (Reply, error)) error {
	return guarded(func() (err error) {
		*reply, err = work()
		return err
	})
}

func (h *handler) Status(call node.StatusCall, reply *WireStatus) error {
	err := storeReply(&reply.Status, func() (node.Status, error) { return h.service.Status(h.ctx, call) })
	if err != nil {
		return err
	}
	// The leader drops a connection on which Status fails, so a panic here must not fail the call.
	guard.Run("finding the secrets in a status", func() { reply.Secrets = record.SecretsIn(reply.Status) })
	h.onStatus(reply.Status)
	return nil
}

func (h *handler) Launch(call node.Call, _ *noReply) error {
	return guarded(func() error { return h.service.Launch(h.ctx, call) })
}

func (h *handler) Look(call node.LookCall, reply *WireLook) error {
	return storeReply(reply, func() (WireLook, error) {
		look, err := h.service.Look(h.ctx, call)
		packed := packLook(look)
		packed.Secrets = record.SecretsIn(packed)
		return packed, err
	})
}

func (h *handler) Pace(call node.Call, reply *map[int]diagnose.PythonState) error {
	return storeReply(reply, func() (map[int]diagnose.PythonState, error) { return h.service.Pace(h.ctx, call) })
}

func (h *handler) Collect(call node.CollectCall, reply *[]record.Collected) error {
	return storeReply(reply, func() ([]record.Collected, error) { return h.service.Collect(h.ctx, call) })
}

func (h *handler) BeginRescue(call node.Call, reply *node.RescueOffers) error {
	return storeReply(reply, func() (node.RescueOffers, error) { return h.service.BeginRescue(h.ctx, call) })
}

func (h *handler) Rescue(call node.RescueCall, reply *node.RescueReply) error {
	return storeReply(reply, func() (node.RescueReply, error) {
		rescue, err := h.service.Rescue(h.ctx, call)
		return record.Redacted(rescue), err // The reason can quote an exception, and the leader decides nothing by it.
	})
}

func (h *handler) SignalToSave(call node.SaveCall, reply *node.SaveProgress) error {
	return storeReply(reply, func() (node.SaveProgress, error) { return h.service.SignalToSave(h.ctx, call) })
}

func (h *handler) EndSaving(call node.EndSavingCall, _ *noReply) error {
	return guarded(func() error { return h.service.EndSaving(h.ctx, call) })
}

func (h *handler) Kill(call node.KillCall, _ *noReply) error {
	return guarded(func() error { return h.service.Kill(h.ctx, call) })
}

func (h *handler) Release(call node.Call, _ *noReply) error {
	return guarded(func() error { return h.service.Release(h.ctx, call) })
}

func (h *handler) Probe(call node.ProbeCall, reply *host.Report) error {
	return storeReply(reply, func() (host.Report, error) { return h.service.Probe(h.ctx, call) })
}

func (h *handler) Signal(call node.SignalCall, _ *noReply) error {
	return guarded(func() error { return h.service.Signal(h.ctx, call) })
}

func (h *handler) Dismiss(call node.DismissCall, _ *noReply) error {
	return guarded(func() error { return h.service.Dismiss(h.ctx, call) })
}
