package record

import (
	"crypto/rand"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"time"
)

// jobMemory is how long what is kept of a job outlasts its last change. Schedulers reuse their ids.
const jobMemory = 30 * 24 * time.Hour

// JobDir returns the folder in state for what must outlast a requeue of a job. It forgets old jobs.
func JobDir(state, job string) string {
	dir := filepath.Join(state, "jobs", "job-"+url.PathEscape(job))
	forget(dir)
	return dir
}

func forget(dir string) {
	if info, err := os.Stat(dir); err == nil && time.Since(info.ModTime()) > jobMemory {
		_ = os.RemoveAll(dir)
	}
}

// WriteAtomically writes a file whole or not at all, and makes its folder.
func WriteAtomically(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft := filepath.Join(filepath.Dir(path), ".draft-"+rand.Text())
	defer os.Remove(draft)
	if err := writeFile(draft, data); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// ReadJSON reads a file that a person may have edited.
func ReadJSON(path string, value any) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a file")
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	damage := &redactionRepairer{path: path}
	return damage.decode(withoutBOM(data), value)
}
