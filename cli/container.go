package cli

// This file adapts the flags that an inner agent has inherited to a container, which lacks the leader's files.

import (
	"os"
	"path/filepath"
	"time"

	"github.com/urfave/cli/v2"

	"stepwatch/internal/guard"
	"stepwatch/launcher"
	"stepwatch/record"
)

// statTimeout bounds the look at a path, since its file system may hang.
const statTimeout = time.Second

// pathExists reports true also if the file system hangs.
func pathExists(path string) bool {
	return guard.WithTimeout(statTimeout, true, func() bool {
		_, err := os.Stat(path)
		return err == nil
	})
}

// inheritsChecksInContainer reports whether this is an inner agent that runs its leader's --check commands in a
// container of pyxis or Apptainer.
func inheritsChecksInContainer(c *cli.Context) bool {
	leader := leaderOf(c)
	if leader == nil || len(leader.Flags["check"]) == 0 || !isInherited(c, leader, "check") {
		return false
	}
	return launcher.InApptainer(os.Environ()) || pathExists(launcher.EnrootLockFile)
}

// keepRecordOutOfContainer is for an agent that loses its leader, and then keeps a record of its own. If a pyxis
// container does not see the leader's folder, that record goes to a tmpfs, and so not into a named or saved container.
func keepRecordOutOfContainer(c *cli.Context) {
	if !pathExists(launcher.EnrootLockFile) {
		return
	}
	dir := c.String("dir")
	if dir == "" {
		dir, _ = record.StateDir() // Without a home the path is empty, and does not exist.
	}
	if !pathExists(dir) {
		_ = c.Set("dir", filepath.Join(launcher.PyxisDir, "record"))
	}
}
