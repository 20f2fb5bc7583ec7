package heartbeat

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"stepwatch/launcher"
)

// Beat sends one heartbeat on behalf of a script. With a nil step the count goes up by one, unless a
// phase is given. The phase lasts until the rank's next Beat.
func Beat(socket string, step *int64, phase Phase) error {
	lines := "hello " + version + " once"
	if rank := launcher.RankInfoOf(os.Environ()).Rank; rank != launcher.NoRank {
		lines += fmt.Sprintf(" rank=%d", rank) // we may be gone before our environment is read
	}
	lines += "\n" + phase.line() + "\n"
	if step != nil {
		lines += fmt.Sprintf("step %d\n", *step)
	} else if phase.Name == "" {
		lines += "step\n"
	}
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err != nil {
		conn, err = dialAbstract(socket)
	}
	if err != nil {
		return fmt.Errorf("cannot reach the supervisor: %w", err)
	}
	defer conn.Close()
	_, err = conn.Write([]byte(lines))
	return err
}

// dialAbstract connects to the supervisor's abstract address. Any user can bind such an address, so the
// owner is checked.
func dialAbstract(socket string) (net.Conn, error) {
	conn, err := net.DialTimeout("unix", abstractAddress(socket), time.Second)
	if err != nil {
		return nil, err
	}
	owner := credentials(conn.(*net.UnixConn))
	if owner == nil || int(owner.Uid) != os.Geteuid() {
		conn.Close()
		return nil, errors.New("its address belongs to another user")
	}
	return conn, nil
}
