package heartbeat

import (
	"fmt"
	"net"
	"os"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

const dialTimeout = time.Second

// Beat sends one heartbeat on behalf of a script. It is the client behind "stepwatch beat". With a nil step the rank's
// step number goes up by one, unless a phase is given. The phase lasts until the rank's next heartbeat of this kind.
func Beat(socketPath string, step *int64, phase Phase) error {
	lines := "hello " + protocolVersion + " once"
	// This process may have exited before the server reads its environment, so the rank goes into the line.
	if rank := launcher.RankInfoOf(os.Environ()).Rank; rank != launcher.NoRank {
		lines += fmt.Sprintf(" rank=%d", rank)
	}
	lines += "\n" + phase.line() + "\n"
	if step != nil {
		lines += fmt.Sprintf("step %d\n", *step)
	} else if phase.Name == "" {
		lines += "step\n"
	}

	conn, err := net.DialTimeout("unix", socketPath, dialTimeout)
	if err != nil {
		conn, err = proc.DialOwnUser(socketPath, dialTimeout)
	}
	if err != nil {
		return fmt.Errorf("cannot reach the supervisor: %w", err)
	}
	defer conn.Close()
	_, err = conn.Write([]byte(lines))
	return err
}
