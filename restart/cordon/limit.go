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

// slotPrefix begins the name of each symbolic link that counts one cordon of a job.
const slotPrefix = "cordon-"

// reserve counts a node against the limit of a job's cordons. The count covers requeues and all tasks of an array.
// If the job has reached the limit, reserve returns the nodes that the job has cordoned earlier.
//
// The job has one slot for each cordon that it may make, and a slot is taken by a symbolic link to the node's name.
// Making a link is atomic, on NFS too, so tasks that reserve at the same time cannot exceed the limit.
func (l List) reserve(job, node string, limit int) (reserved bool, earlierNodes []string, err error) {
	dir := record.JobDir(string(l), job)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return false, nil, fmt.Errorf("cannot count the job's cordons: %w", err)
	}
	for slot := range limit {
		link := filepath.Join(dir, slotPrefix+strconv.Itoa(slot+1))
		if err := os.Symlink(node, link); err != nil && !errors.Is(err, fs.ErrExist) {
			return false, nil, fmt.Errorf("cannot count the job's cordons: %w", err)
		}
		holder, _ := os.Readlink(link)
		if holder == node {
			return true, nil, nil
		}
		earlierNodes = append(earlierNodes, holder)
	}
	return false, earlierNodes, nil
}

// freeSlots frees the slots that a node holds, in all jobs.
func (l List) freeSlots(node string) {
	allJobs := filepath.Dir(record.JobDir(string(l), "any"))
	_ = filepath.WalkDir(allJobs, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && strings.HasPrefix(entry.Name(), slotPrefix) {
			if holder, _ := os.Readlink(path); holder == node {
				_ = os.Remove(path)
			}
		}
		return nil
	})
}
