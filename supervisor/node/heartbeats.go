package node

import (
	"context"
	"io"
	"path/filepath"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/internal/secret"
	"stepwatch/supervisor/heartbeat"
)

const (
	// heartbeatSocketName is the name of the heartbeat socket in the private folder.
	heartbeatSocketName = "beat"
	// heartbeatDrainTimeout bounds the wait for the last lines of clients that have died.
	heartbeatDrainTimeout = 250 * time.Millisecond
)

// heartbeats is the socket on which an attempt's processes report. A nil *heartbeats stands for a socket that could not
// be opened, and behaves like one to which nobody has connected.
type heartbeats struct {
	path   string
	server *heartbeat.Server
	// abstractAddress is the server's second listener, which works while the folder is missing. It may be nil.
	abstractAddress io.Closer
}

func listenForHeartbeats(folder *privateFolder) (*heartbeats, error) {
	path := filepath.Join(folder.inner, heartbeatSocketName)
	server, err := heartbeat.Listen(path, identifyClient)
	if err != nil {
		return nil, err
	}
	folder.registerSocket(heartbeatSocketName, server.ServeAlso)
	// An error is ignored, since only a beat that is sent while the folder is missing needs the abstract address.
	abstractAddress, _ := server.ListenAbstract(path)
	return &heartbeats{path: path, server: server, abstractAddress: abstractAddress}, nil
}

// identifyLimiter bounds the threads that are taken up when hundreds of clients connect at once.
var identifyLimiter = proc.NewThreadLimiter()

// identifyClient reads what the server needs to find the rank of a process that has connected.
func identifyClient(pid int) (identity heartbeat.Identity) {
	identifyLimiter.Run(nil, func() {
		process := procfs.Process(pid)
		identity.Environ = process.Environ()
		identity.Args = process.Args()
		identity.Ancestors = proc.Ancestors(pid)
		identity.InnerPID = process.Status().InnerID
	})
	// A wrapper script may have set secrets that stepwatch lacks.
	secret.ForThisProcess().LearnEnvironment(identity.Environ)
	return identity
}

// Ask puts a question to the wanted clients, and returns their answers by pid.
func (h *heartbeats) Ask(ctx context.Context, topic string, wanted func(heartbeat.Client) bool) map[int][]byte {
	if h == nil {
		return nil
	}
	return h.server.Ask(ctx, topic, wanted)
}

func (h *heartbeats) clients() []heartbeat.Client {
	if h == nil {
		return nil
	}
	return h.server.Clients()
}

// poll returns each rank's progress since the last call. It also brings the history up to date.
func (h *heartbeats) poll() []heartbeat.Progress {
	if h == nil {
		return nil
	}
	return h.server.Poll()
}

func (h *heartbeats) history() heartbeat.History {
	if h == nil {
		return heartbeat.History{}
	}
	return h.server.History()
}

func (h *heartbeats) pageStates() map[int]heartbeat.PageState {
	if h == nil {
		return nil
	}
	return h.server.PageStates()
}

func (h *heartbeats) totals() heartbeat.Totals {
	if h == nil {
		return heartbeat.Totals{}
	}
	return h.server.Totals()
}

// watchesOptimizers reports whether the hook of any client is watching PyTorch's optimizers.
func (h *heartbeats) watchesOptimizers() bool { return h != nil && h.server.HookWatchesOptimizers() }

// drain reads what dead clients have sent. It returns the number of lines and connections that were thrown away during
// the attempt, because they broke the protocol.
func (h *heartbeats) drain() (dropped int) {
	if h == nil {
		return 0
	}
	ctx, cancel := context.WithTimeout(context.Background(), heartbeatDrainTimeout)
	defer cancel()
	h.server.Drain(ctx)
	return h.server.Dropped()
}

func (h *heartbeats) closeAbstractAddress() {
	if h != nil && h.abstractAddress != nil {
		h.abstractAddress.Close()
	}
}

func (h *heartbeats) close() {
	if h != nil {
		h.server.Close()
	}
}
