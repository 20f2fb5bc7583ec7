package heartbeat

import (
	"fmt"
	"net"
	"os"
	"time"

	"stepwatch/probes"
)

// Beat sends one heartbeat on behalf of a script. With a nil step the count goes up by one, unless a
// phase is given. The phase lasts until the rank's next Beat.
func Beat(socket string, step *int64, phase Phase) error {
	lines := "hello " + version + " once"
	if rank := PlaceOf(os.Environ()).Rank; rank != probes.NoRank {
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
		conn, err = net.DialTimeout("unix", abstractAddress(socket), time.Second)
	}
	if err != nil {
		return fmt.Errorf("cannot reach the supervisor: %w", err)
	}
	defer conn.Close()
	_, err = conn.Write([]byte(lines))
	return err
}
