package cluster

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"slices"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
)

// open lets agents in: through a Unix socket, and over the network only if there may be any elsewhere.
func (l *Leader) open() {
	place := l.config.Role
	serve := func(listener net.Listener, err error) bool {
		if err != nil {
			l.warn("warning: other nodes cannot join: %v", err)
			return false
		}
		l.atClose(func() { listener.Close() })
		go guard.AcceptAll(listener, func(conn net.Conn) { go l.welcome(tls.Server(conn, l.secured())) })
		return true
	}
	// An abstract socket leaves no file behind. Anyone can reach it, as they can a port, and the same secret guards it.
	if local := "@stepwatch-" + rand.Text(); place.Address == "" && serve(net.Listen("unix", local)) {
		l.contact.Addresses = []string{local}
	}
	if place.Address != "" || place.Peers && !place.Local || !place.Peers && spansNodes(l.config.Node.Command, l.config.Node.Name) {
		bind, port, _ := net.SplitHostPort(place.Address)
		if ip := net.ParseIP(bind); ip == nil || !ip.IsLoopback() { // the name may be a service's, and not ours
			bind = ""
		}
		if listener, err := net.Listen("tcp", net.JoinHostPort(bind, cmp.Or(port, "0"))); serve(listener, err) {
			_, port, _ = net.SplitHostPort(listener.Addr().String())
			if place.Address == "" {
				l.contact.Addresses = append(l.contact.Addresses, ownAddresses(port)...)
			} else {
				name, _, _ := net.SplitHostPort(place.Address)
				l.contact.Addresses = []string{net.JoinHostPort(name, port)}
			}
		}
	}
	if place.Peers && (place.Address == "" || os.Getenv(SecretVariable) == "") {
		l.publishContact()
	}
	if place.Peers {
		l.watching.Do(func() { go l.watch() })
	}
}

// publishContact writes our Contact to a file in the user's home directory, which Close removes. It writes in the
// background, because that file system may hang.
func (l *Leader) publishContact() {
	data, _ := json.Marshal(l.contact)
	go func() {
		path, err := l.config.meetingPlace()
		if err == nil {
			err = record.WriteAtomically(path, data)
		}
		if err != nil {
			l.warn("warning: other nodes cannot join: %v", err)
			return
		}
		l.atClose(func() { _ = guard.WithTimeout(time.Second, nil, func() error { return os.Remove(path) }) })
	}()
}

// welcome drops a stranger without a word: ports get scanned.
func (l *Leader) welcome(conn net.Conn) {
	var hello Hello
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	if receive(conn, &hello) != nil {
		conn.Close()
		return
	}
	l.mu.Lock()
	m, answer := l.seat(hello)
	if answer.Refusal != "" && !l.refusals[answer.Refusal] && len(l.refusals) < 8 {
		l.refusals[answer.Refusal] = true
		l.warn("warning: %s cannot join: %s", hello.Node, answer.Refusal)
	}
	l.mu.Unlock()
	l.watching.Do(func() { go l.watch() })
	answer.Process = ownProcess()
	answer.Direct = conn.RemoteAddr().Network() == "unix" || conn.RemoteAddr().String() == hello.From
	welcomed := time.Now()
	if send(conn, answer) != nil || m == nil {
		conn.Close()
		return
	}
	_ = conn.SetDeadline(time.Time{})
	connection := newConnection(conn, answer.Direct, hello.Process)
	client := rpc.NewClient(connection)
	defer client.Close()
	l.mu.Lock()
	old := m.client
	m.session = session{conn: connection, client: client, called: welcomed}
	m.heard = time.Now()
	l.mu.Unlock()
	if old != nil {
		go old.Close()
	}
	l.listen(m, client)
}

// seat finds the member that an agent is. It needs the lock.
func (l *Leader) seat(hello Hello) (*member, Welcome) {
	refuse := func(over bool, format string, args ...any) (*member, Welcome) {
		return nil, Welcome{Refusal: fmt.Sprintf(format, args...), Over: over}
	}
	place, a := seat{hello.Step, hello.Index}, l.attempt
	if l.peers() {
		place.step = ""
	}
	m := l.byIndex[place]
	switch {
	case hello.Version != l.config.Version:
		return refuse(false, "the leader has stepwatch %s, and this node %s; install the same on all", l.config.Version, hello.Version)
	case l.peers() && (hello.Size != l.config.Role.Size || hello.Index == 0):
		return refuse(false, "the leader is node 0 of %d, and this one says that it is %d of %d", l.config.Role.Size, hello.Index, hello.Size)
	case l.closed:
		return refuse(false, "the leader is exiting")
	case m != nil && m.Instance == hello.Instance:
		return m, Welcome{}
	case a.ending || !l.peers() && hello.Attempt != a.number || l.peers() && a.number > 1:
		return refuse(true, "its attempt is over")
	case m != nil && (l.peers() || m.presence != departed):
		return refuse(false, "node %d has joined already, from %s", hello.Index, m.Node)
	}
	if !l.peers() && !slices.ContainsFunc(l.members[1:], func(m *member) bool { return m.Step == hello.Step || !m.done() }) {
		l.forget() // the command is a script, and has gone on to its next launcher
	}
	m = &member{Hello: hello, joined: time.Now(), heard: time.Now()}
	if !l.peers() {
		m.settling = new(sync.Once)
	}
	l.members, l.byIndex[place] = append(l.members, m), m
	return m, Welcome{}
}

// forget drops the inner agents. It needs the lock.
func (l *Leader) forget() {
	for _, m := range l.members[1:] {
		m.forgotten = true
		m.presence = departed
		if m.client != nil {
			go m.client.Close()
		}
	}
	l.members = slices.Clone(l.members[:1])
	clear(l.byIndex)
}
