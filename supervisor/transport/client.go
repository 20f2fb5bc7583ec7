package transport

import (
	"context"
	"errors"
	"fmt"
	"net/rpc"

	"stepwatch/diagnose"
	"stepwatch/internal/secret"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/node"
)

// ErrDisconnected is in the error of a call whose connection has ended. The agent may have received the call or not.
var ErrDisconnected = errors.New("the connection has ended")

var errNoDeadline = errors.New("cannot call another node without a deadline")

// Client is the node.Service of an agent, for as long as one connection lasts. It is safe for concurrent use.
type Client struct {
	conn *Conn
	rpc  *rpc.Client
}

var _ node.Service = (*Client)(nil)

func newClient(conn *Conn) *Client {
	return &Client{conn: conn, rpc: rpc.NewClient(conn)}
}

// Conn returns the client's connection, which can tell how it has ended.
func (c *Client) Conn() *Conn {
	return c.conn
}

// Close ends the connection and all calls on it. Like Conn.Close, it can block.
func (c *Client) Close() {
	_ = c.rpc.Close()
}

// invoke calls a method of the agent's handler, and waits for the reply until ctx ends.
func invoke[Reply any](ctx context.Context, c *Client, method string, argument any) (Reply, error) {
	var none Reply
	if _, hasDeadline := ctx.Deadline(); !hasDeadline {
		return none, errNoDeadline
	}
	// Even sending can block, if the agent has stopped reading.
	reply := new(Reply)
	done := make(chan *rpc.Call, 1)
	go c.rpc.Go(handlerName+"."+method, argument, reply, done)
	select {
	case call := <-done:
		err := call.Error
		if err == nil {
			return *reply, nil
		}
		if _, fromAgent := errors.AsType[rpc.ServerError](err); fromAgent {
			return none, err
		}
		return none, fmt.Errorf("%w: %w", ErrDisconnected, err)
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// invokeForEffect is invoke for a method that has no result.
func invokeForEffect(ctx context.Context, c *Client, method string, argument any) error {
	_, err := invoke[noReply](ctx, c, method, argument)
	return err
}

// Status implements node.Service.
func (c *Client) Status(ctx context.Context, call node.StatusCall) (node.Status, error) {
	reply, err := invoke[WireStatus](ctx, c, "Status", call)
	secret.ForThisProcess().Learn(reply.Secrets...)
	return reply.Status, err
}

// Launch implements node.Service.
func (c *Client) Launch(ctx context.Context, call node.Call) error {
	return invokeForEffect(ctx, c, "Launch", call)
}

// Look implements node.Service. Threads that have equal stacks share one list of frames.
func (c *Client) Look(ctx context.Context, call node.LookCall) (node.LookReply, error) {
	reply, err := invoke[WireLook](ctx, c, "Look", call)
	secret.ForThisProcess().Learn(reply.Secrets...)
	return unpackLook(reply), err
}

// Pace implements node.Service.
func (c *Client) Pace(ctx context.Context, call node.Call) (map[int]diagnose.PythonState, error) {
	return invoke[map[int]diagnose.PythonState](ctx, c, "Pace", call)
}

// Collect implements node.Service.
func (c *Client) Collect(ctx context.Context, call node.CollectCall) ([]record.Collected, error) {
	return invoke[[]record.Collected](ctx, c, "Collect", call)
}

// BeginRescue implements node.Service.
func (c *Client) BeginRescue(ctx context.Context, call node.Call) (node.RescueOffers, error) {
	return invoke[node.RescueOffers](ctx, c, "BeginRescue", call)
}

// Rescue implements node.Service.
func (c *Client) Rescue(ctx context.Context, call node.RescueCall) (node.RescueReply, error) {
	return invoke[node.RescueReply](ctx, c, "Rescue", call)
}

// SignalToSave implements node.Service.
func (c *Client) SignalToSave(ctx context.Context, call node.SaveCall) (node.SaveProgress, error) {
	return invoke[node.SaveProgress](ctx, c, "SignalToSave", call)
}

// EndSaving implements node.Service.
func (c *Client) EndSaving(ctx context.Context, call node.EndSavingCall) error {
	return invokeForEffect(ctx, c, "EndSaving", call)
}

// Kill implements node.Service.
func (c *Client) Kill(ctx context.Context, call node.KillCall) error {
	return invokeForEffect(ctx, c, "Kill", call)
}

// Release implements node.Service.
func (c *Client) Release(ctx context.Context, call node.Call) error {
	return invokeForEffect(ctx, c, "Release", call)
}

// Probe implements node.Service.
func (c *Client) Probe(ctx context.Context, call node.ProbeCall) (host.Report, error) {
	return invoke[host.Report](ctx, c, "Probe", call)
}

// Signal implements node.Service.
func (c *Client) Signal(ctx context.Context, call node.SignalCall) error {
	return invokeForEffect(ctx, c, "Signal", call)
}

// Dismiss implements node.Service.
func (c *Client) Dismiss(ctx context.Context, call node.DismissCall) error {
	return invokeForEffect(ctx, c, "Dismiss", call)
}
