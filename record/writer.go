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

// maxQueuedTasks bounds the writes that wait for a slow disk. Further writes are dropped, with a warning.
const maxQueuedTasks = 1024

// Writer keeps the record of a run. All its work happens on a goroutine, so a disk that is full, read-only or hung
// costs the record and never the job.
type Writer struct {
	tasks chan func() error
	// done is closed when the goroutine has ended.
	done chan struct{}
	// warn tells of the first failure, and ignores the later ones.
	warn func(error)
	dir  atomic.Pointer[string]

	// The remaining fields belong to the goroutine.
	log *os.File
	// lineUnfinished means that a failed write has left the log without its final newline.
	lineUnfinished bool
	incidentCount  int
}

// Create starts a record in dir, or in the state folder if dir is empty. An agent that has lost its leader passes
// isLeader false, and its record goes into a subfolder of the run's. warn hears of the first failure.
func Create(dir string, isLeader bool, warn func(error)) *Writer {
	var once sync.Once
	w := &Writer{tasks: make(chan func() error, maxQueuedTasks), done: make(chan struct{})}
	w.warn = func(err error) {
		once.Do(func() { warn(fmt.Errorf("cannot keep the record of this run: %w", err)) })
	}
	go func() {
		defer close(w.done)
		w.run(func() error { return w.open(dir, isLeader) })
		for task := range w.tasks {
			w.run(task)
		}
		w.log.Close()
	}()
	return w
}

// run does one task, and warns if the task fails or panics.
func (w *Writer) run(task func() error) {
	var failure error
	panicked := guard.Catch("writing the record", func() { failure = task() })
	if err := cmp.Or(panicked, failure); err != nil {
		w.warn(err)
	}
}

func (w *Writer) open(dir string, isLeader bool) (err error) {
	inStateDir := dir == ""
	if inStateDir {
		dir, err = defaultRunDir()
	} else {
		dir, err = filepath.Abs(dir)
	}
	if err != nil {
		return err
	}
	if !isLeader {
		host, _ := os.Hostname()
		dir = filepath.Join(dir, nodesDir, host)
	} else if inStateDir {
		defer pruneRuns(filepath.Dir(dir))
	}
	w.log, err = createLog(dir)
	if err != nil {
		return err
	}
	w.dir.Store(new(filepath.Dir(w.log.Name())))
	if isLeader {
		markLatest(w.log.Name())
	}
	if !inStateDir {
		linkExternalLog(w.log.Name(), time.Now())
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

// Enqueue runs a task that writes to a disk, on the Writer's goroutine and after all earlier tasks. It never blocks.
func (w *Writer) Enqueue(task func() error) {
	select {
	case w.tasks <- task:
	default:
		w.warn(errors.New("the disk does not keep up"))
	}
}

// enqueueInRunDir is Enqueue for a task that writes into the run directory. Without such a directory, the task is
// dropped.
func (w *Writer) enqueueInRunDir(task func() error) {
	w.Enqueue(func() error {
		if w.log == nil {
			return nil
		}
		return task()
	})
}

// Append adds an event to the log, without its secrets. An event without a time gets the present time.
func (w *Writer) Append(event Event) {
	event.Time = cmp.Or(event.Time, time.Now())
	w.enqueueInRunDir(func() error {
		line, err := json.Marshal(Redacted(event))
		if err != nil {
			return err
		}
		if w.lineUnfinished {
			line = append([]byte("\n"), line...)
		}
		written, err := w.log.Write(append(line, '\n'))
		w.lineUnfinished = err != nil && (w.lineUnfinished || written > 0)
		return err
	})
}

// SaveIncident writes an incident's folder, with its stacks as text for people to read. The caller has redacted
// both, since the same incident goes to other places too. The evidence is added last, so that a failure to store the
// evidence never costs the incident.
func (w *Writer) SaveIncident(incident Incident, stacksText string, evidence EncodeFunc) {
	w.enqueueInRunDir(func() error {
		w.incidentCount++
		folder := incidentFolder(w.Dir(), w.incidentCount)
		if err := writeIncidentFolder(folder, incident, stacksText); err != nil {
			return err
		}
		return writeEvidence(filepath.Join(folder, evidenceFile), evidence)
	})
}

// writeIncidentFolder writes the folder whole or not at all.
func writeIncidentFolder(folder string, incident Incident, stacksText string) error {
	data, err := json.MarshalIndent(incident, "", incidentIndent)
	if err != nil {
		return err
	}
	draft := filepath.Join(filepath.Dir(folder), ".draft")
	defer os.RemoveAll(draft)
	err = errors.Join(
		os.MkdirAll(draft, 0o700),
		writeFile(filepath.Join(draft, incidentFile), data),
		writeFile(filepath.Join(draft, stacksFile), []byte(stacksText)),
	)
	if err != nil {
		return err
	}
	return os.Rename(draft, folder)
}

// Close ends the record. It waits until all is written, but no longer than timeout.
func (w *Writer) Close(timeout time.Duration) {
	close(w.tasks)
	w.await(w.done, timeout)
}

// Flush waits until all is written so far, but no longer than timeout.
func (w *Writer) Flush(timeout time.Duration) {
	flushed := make(chan struct{})
	w.Enqueue(func() error {
		close(flushed)
		return nil
	})
	w.await(flushed, timeout)
}

func (w *Writer) await(written <-chan struct{}, timeout time.Duration) {
	select {
	case <-written:
	case <-time.After(timeout):
		w.warn(errors.New("the disk does not answer"))
	}
}
