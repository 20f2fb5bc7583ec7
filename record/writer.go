package record

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"stepwatch/internal/guard"
)

const backlog = 1024

// Writer keeps the record of a run. All its work happens on a goroutine, so a disk that is full,
// read-only or hung costs the record and never the job.
type Writer struct {
	tasks chan func() error
	done  chan struct{}
	warn  func(error)
	dir   atomic.Pointer[string]

	// These belong to the goroutine.
	log       *os.File
	torn      bool // the last line was cut short
	incidents int
}

// Create starts a record in dir, or in the default place if that is empty. Only a leader's is the run's
// own; that of an agent without one goes below it. warn hears of the first failure.
func Create(dir string, leader bool, warn func(error)) *Writer {
	var once sync.Once
	w := &Writer{tasks: make(chan func() error, backlog), done: make(chan struct{}), warn: func(err error) {
		once.Do(func() { warn(fmt.Errorf("cannot keep the record of this run: %w", err)) })
	}}
	go func() {
		defer close(w.done)
		err := withoutPanic(func() error { return w.open(dir, leader) })
		if err != nil {
			w.warn(err)
		}
		for task := range w.tasks {
			if w.log == nil {
				continue
			}
			if err := withoutPanic(task); err != nil {
				w.warn(err)
			}
		}
		w.log.Close()
	}()
	return w
}

// withoutPanic runs a task, and turns a panic into the task's error.
func withoutPanic(task func() error) error {
	var err error
	panicked := guard.Catch("writing the record", func() { err = task() })
	return cmp.Or(panicked, err)
}

func (w *Writer) open(dir string, leader bool) (err error) {
	if dir == "" {
		if dir, err = defaultDir(); err == nil && leader {
			defer prune(filepath.Dir(dir))
		}
	} else {
		dir, err = filepath.Abs(dir)
	}
	if host, _ := os.Hostname(); !leader {
		dir = filepath.Join(dir, "nodes", host)
	}
	if err != nil {
		return err
	}
	if w.log, err = claim(dir); err != nil {
		return err
	}
	w.dir.Store(new(filepath.Dir(w.log.Name())))
	if leader {
		markLatest(w.log.Name())
	}
	return nil
}

// Dir returns the run directory, or "" if there is none.
func (w *Writer) Dir() string {
	if dir := w.dir.Load(); dir != nil {
		return *dir
	}
	return ""
}

func (w *Writer) enqueue(task func() error) {
	select {
	case w.tasks <- task:
	default:
		w.warn(errors.New("the disk does not keep up"))
	}
}

// Enqueue does some other writing in its turn, under the same terms as the record's own.
func (w *Writer) Enqueue(task func() error) { w.enqueue(task) }

// Append adds an event to the log, without its secrets.
func (w *Writer) Append(event Event) {
	event.Time = cmp.Or(event.Time, time.Now())
	w.enqueue(func() error {
		line, err := json.Marshal(Redacted(event))
		if err != nil {
			return err
		}
		if w.torn {
			line = append([]byte("\n"), line...)
		}
		n, err := w.log.Write(append(line, '\n'))
		w.torn = err != nil && (w.torn || n > 0)
		return err
	})
}

// SaveIncident writes an incident's folder, whole or not at all. stacksText goes beside it, for people. The caller
// has redacted both, since the same incident goes to other places too.
func (w *Writer) SaveIncident(incident Incident, stacksText string) {
	w.enqueue(func() error {
		data, err := json.MarshalIndent(incident, "", " ")
		if err != nil {
			return err
		}
		w.incidents++
		parent := filepath.Join(w.Dir(), incidentsDir)
		draft := filepath.Join(parent, ".draft")
		defer os.RemoveAll(draft)
		err = errors.Join(
			os.MkdirAll(draft, 0o700),
			writeFile(filepath.Join(draft, incidentFile), data),
			writeFile(filepath.Join(draft, "stacks.txt"), []byte(stacksText)),
		)
		if err != nil {
			return err
		}
		return os.Rename(draft, filepath.Join(parent, fmt.Sprintf("%04d", w.incidents)))
	})
}

func writeFile(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}

// Close waits until all is written, but no longer than patience.
func (w *Writer) Close(patience time.Duration) {
	close(w.tasks)
	select {
	case <-w.done:
	case <-time.After(patience):
		w.warn(errors.New("the disk does not answer"))
	}
}
