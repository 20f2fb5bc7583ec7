package cordon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"stepwatch/record"
)

// Claim counts a node against the cordons that one job may make, across requeues and the tasks of an
// array. Each is a numbered link to the node's name. Making one is atomic, on NFS too, so jobs that
// claim at once cannot exceed the cap. It returns the nodes that fill it, if they do.
func (l List) Claim(job, node string, most int) (granted bool, earlier []string, err error) {
	dir := record.JobDir(string(l), job)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return false, nil, fmt.Errorf("cannot count the job's cordons: %w", err)
	}
	for slot := range most {
		link := filepath.Join(dir, "cordon-"+strconv.Itoa(slot+1))
		if err := os.Symlink(node, link); err != nil && !errors.Is(err, fs.ErrExist) {
			return false, nil, fmt.Errorf("cannot count the job's cordons: %w", err)
		}
		holder, _ := os.Readlink(link)
		if holder == node {
			return true, nil, nil
		}
		earlier = append(earlier, holder)
	}
	return false, earlier, nil
}

func (l List) release(node string) {
	root := filepath.Dir(record.JobDir(string(l), "any"))
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && strings.HasPrefix(entry.Name(), "cordon-") {
			if holder, _ := os.Readlink(path); holder == node {
				_ = os.Remove(path)
			}
		}
		return nil
	})
}
