package node

import (
	"io"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"

	"stepwatch/clients"
	"stepwatch/internal/proc"
	"stepwatch/supervisor/standby"
)

// HostStandby makes this process the host of the standby at an address, until stop is called. It does nothing if
// another stepwatch of the job is the host on this node.
func HostStandby(address string) (stop func()) {
	host, err := standby.Listen(address, makeHookFolder)
	if err != nil {
		return func() {}
	}
	return host.Close
}

// OnlyHostStandby is the whole work of a stepwatch in the Slurm step that keeps the standbys. It returns when its input
// ends. It ignores signals. If it exited, Slurm would end the step and kill the warm ranks, perhaps during a save.
func OnlyHostStandby(address string) error {
	if err := Prepare(); err != nil {
		return err
	}
	unread := make(chan os.Signal, 1)
	signal.Notify(unread, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2)
	proc.ReapOrphans()
	stop := HostStandby(address)
	defer stop()
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

func makeHookFolder() (pythonPath []string, remove func(), err error) {
	folder, err := newPrivateFolder(folderParents(os.TempDir()), clients.PythonFiles(true), func(error) {})
	if err != nil {
		return nil, nil, err
	}
	return clients.PythonPath(folder.inner, true), folder.remove, nil
}
