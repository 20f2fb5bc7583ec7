package guard

import (
	"errors"
	"net"
	"time"
)

// AcceptAll calls serve for one connection after another, until the listener is closed. It keeps going after any
// other error, such as a lack of descriptors, and after a panic in serve.
func AcceptAll(listener net.Listener, serve func(net.Conn)) {
	const retryPause = 100 * time.Millisecond
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(retryPause)
		default:
			Run("accepting a connection", func() { serve(conn) })
		}
	}
}
