package standby

// This file has the calls between a stepwatch and its node's Host.

import (
	"errors"
	"net/rpc"
	"time"

	"stepwatch/internal/proc"
)

const (
	serviceName = "Host"
	callTimeout = 2 * time.Second
)

// ErrNoHost means that no process hosts the job's standby on this node.
var ErrNoHost = errors.New("no stepwatch on this node keeps running across restarts, so none can keep a standby")

// Call is the argument of every call. Each call uses some of the fields.
type Call struct {
	Attempt    int
	Command    string
	Submission Submission
	Reason     string
}

// Reply is the result of every call.
type Reply struct {
	Address string
	WhyCold string
	State   State
}

// hostService gives the Host's methods the form that net/rpc needs.
type hostService struct{ host *Host }

func (s *hostService) Admit(call Call, reply *Reply) error {
	reply.Address, reply.WhyCold = s.host.admit(call.Attempt, call.Command)
	return nil
}

func (s *hostService) StartedCold(call Call, _ *Reply) error {
	s.host.startedCold(call.Attempt)
	return nil
}

func (s *hostService) Stepped(call Call, _ *Reply) error {
	s.host.stepped(call.Attempt)
	return nil
}

func (s *hostService) Submit(call Call, _ *Reply) error {
	s.host.submit(call.Attempt, call.Submission)
	return nil
}

func (s *hostService) CannotSubmit(call Call, _ *Reply) error {
	s.host.cannotSubmit(call.Reason)
	return nil
}

func (s *hostService) Discard(call Call, _ *Reply) error {
	s.host.discardAsOutdated(call.Reason)
	return nil
}

func (s *hostService) State(_ Call, reply *Reply) error {
	reply.State = s.host.state()
	return nil
}

// Client calls the Host on behalf of one attempt. Each call has a deadline, and a connection of its own.
type Client struct {
	// Address is the Host's abstract address.
	Address string
	Attempt int
}

// Admit returns the standby's address if the command may start warm. Otherwise the error says why it may not. An
// admitted attempt must be followed by StartedCold or Stepped, or else the next attempt is refused.
func (c Client) Admit(command string) (standbyAddress string, err error) {
	reply, err := c.call("Admit", Call{Command: command})
	if err == nil && reply.WhyCold != "" {
		err = errors.New(reply.WhyCold)
	}
	return reply.Address, err
}

// StartedCold says that an admitted command has not started warm after all.
func (c Client) StartedCold() { _, _ = c.call("StartedCold", Call{}) }

// Stepped says that a warm attempt has made a step.
func (c Client) Stepped() { _, _ = c.call("Stepped", Call{}) }

// Submit has a standby prepared from the recordings of a cold attempt.
func (c Client) Submit(submission Submission) error {
	_, err := c.call("Submit", Call{Submission: submission})
	return err
}

// CannotSubmit gives the reason why there is no standby, unless another stepwatch has submitted recordings.
func (c Client) CannotSubmit(reason string) { _, _ = c.call("CannotSubmit", Call{Reason: reason}) }

// Discard ends a standby that no longer fits the job.
func (c Client) Discard(reason string) { _, _ = c.call("Discard", Call{Reason: reason}) }

// State describes the standby. A Host that does not answer has none.
func (c Client) State() State {
	reply, err := c.call("State", Call{})
	if err != nil {
		return State{Stage: Absent, WhyAbsent: err.Error()}
	}
	return reply.State
}

func (c Client) call(method string, call Call) (Reply, error) {
	conn, err := proc.DialOwnUser(c.Address, callTimeout)
	if err != nil {
		return Reply{}, ErrNoHost
	}
	_ = conn.SetDeadline(time.Now().Add(callTimeout))
	client := rpc.NewClient(conn)
	defer client.Close()
	call.Attempt = c.Attempt
	var reply Reply
	if client.Call(serviceName+"."+method, call, &reply) != nil {
		return Reply{}, errors.New("the stepwatch that keeps the standby has not answered")
	}
	return reply, nil
}
