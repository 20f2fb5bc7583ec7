package cordon

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"stepwatch/internal/guard"
	"stepwatch/internal/lazy"
)

// NodeName returns the name by which a scheduler is likely to know this node.
func NodeName() string {
	host, _ := os.Hostname()
	return cmp.Or(os.Getenv("SLURMD_NODENAME"), os.Getenv("NODE_NAME"), host)
}

var validNodeName = lazy.Compile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$`)

// CheckNodeName refuses a node name that could have a special meaning to a shell, to Slurm or in a URL.
func CheckNodeName(node string) error {
	if !validNodeName.Matches(node) {
		return errors.New("a node's name has only letters, digits, dots, dashes and underscores")
	}
	return nil
}

// JobName returns a name that stays the same when a job is run again. Under Slurm the name is the ID of the job, or
// of its array. Elsewhere the name is a digest of the command and the working directory.
func JobName(command []string) string {
	id, _, _ := strings.Cut(SlurmJobID(), "_")
	if id != "" {
		return strings.TrimPrefix(os.Getenv("SLURM_CLUSTER_NAME")+"-"+id, "-")
	}
	// Getwd prefers $PWD, which keeps symbolic links, but asks the file server whether $PWD is right.
	dir := guard.WithTimeout(FileServerTimeout, os.Getenv("PWD"), func() string {
		dir, _ := os.Getwd()
		return dir
	})
	return Digest(dir, command)
}

// Digest returns a short hash of some values, which is fit for a file name or a Kubernetes label.
func Digest(values ...any) string {
	const length = 12
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", values)))[:length]
}

// SlurmJobID returns the ID by which scontrol knows our job, or "" outside Slurm. A task of an array is named
// ARRAY_TASK, because the plain ID of an array's last task means the whole array.
func SlurmJobID() string {
	array := os.Getenv("SLURM_ARRAY_JOB_ID")
	task := os.Getenv("SLURM_ARRAY_TASK_ID")
	if isNumber(array) && isNumber(task) {
		return array + "_" + task
	}
	if id := os.Getenv("SLURM_JOB_ID"); isNumber(id) {
		return id
	}
	return ""
}

// RequeueCount returns the number of times that Slurm has run our job before.
func RequeueCount() int {
	count, _ := strconv.Atoi(os.Getenv("SLURM_RESTART_COUNT"))
	return count
}

func isNumber(text string) bool {
	_, err := strconv.ParseUint(text, 10, 64)
	return err == nil
}
