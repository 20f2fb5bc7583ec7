package cordon

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stepwatch/internal/lazy"
	"stepwatch/probes"
	"stepwatch/record"
)

// format is that of the entries. It changes only if an old reader would misread a new one.
const format = 1

// Entry is one cordon of one node.
type Entry struct {
	Format int       `json:"format"`
	Node   string    `json:"node"`
	Time   time.Time `json:"time"`
	// Expires is zero for an entry that stays until it is cleared.
	Expires  time.Time        `json:"expires,omitzero"`
	Reason   string           `json:"reason"`
	Evidence []probes.Finding `json:"evidence"`
	Job      string           `json:"job,omitempty"`
	Run      string           `json:"run,omitempty"`

	path string
}

func (e Entry) expired() bool { return !e.Expires.IsZero() && time.Now().After(e.Expires) }

// List is the user's list of cordoned nodes, by the folder of their state. Each entry is a file of its
// own that never changes, so any number of jobs can write at once, on a file system without locks too.
type List string

// UserList returns the list of this user.
func UserList() (List, error) {
	state, err := record.StateDir()
	return List(state), err
}

func (l List) dir() string { return filepath.Join(string(l), "nodes") }

// Add stores an entry, and removes those that have expired.
func (l List) Add(entry Entry) error {
	entry.Format = format
	data, err := json.MarshalIndent(record.Redacted(entry), "", " ")
	if err == nil {
		err = record.WriteAtomically(filepath.Join(l.dir(), entry.Time.UTC().Format("20060102-150405-")+rand.Text()[:12]+".json"), data)
	}
	if err != nil {
		return fmt.Errorf("cannot add %s to the node list: %w", entry.Node, err)
	}
	_, _ = l.remove(Entry.expired)
	return nil
}

// Entries returns those in force, by node and then by time. A file that cannot be read costs only
// itself: it is named in the error, and left as it is.
func (l List) Entries() ([]Entry, error) {
	entries, err := l.read()
	return slices.DeleteFunc(entries, Entry.expired), err
}

func (l List) read() ([]Entry, error) {
	entries := []Entry{}
	files, err := os.ReadDir(l.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return entries, nil
	}
	for _, file := range files {
		if strings.HasPrefix(file.Name(), ".") || filepath.Ext(file.Name()) != ".json" {
			continue
		}
		entry := Entry{path: filepath.Join(l.dir(), file.Name())}
		switch problem := record.ReadJSON(entry.path, &entry); {
		case errors.Is(problem, fs.ErrNotExist): // another job has just removed it
		case entry.Format > format:
			err = errors.Join(err, fmt.Errorf("cannot read %s: it has format %d, which needs a newer stepwatch", entry.path, entry.Format))
		case problem != nil:
			err = errors.Join(err, fmt.Errorf("cannot read %s: %w", entry.path, problem))
		case CheckName(entry.Node) != nil:
			err = errors.Join(err, fmt.Errorf("cannot read %s: %q is not the name of a node", entry.path, entry.Node))
		default:
			entries = append(entries, entry)
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Node, b.Node), a.Time.Compare(b.Time)) })
	return entries, err
}

// Clear takes a node off the list, and off the accounts of the jobs that have cordoned it.
func (l List) Clear(node string) (found bool, err error) {
	l.release(node)
	return l.remove(func(e Entry) bool { return e.Node == node })
}

func (l List) remove(wanted func(Entry) bool) (found bool, err error) {
	entries, _ := l.read()
	for _, entry := range entries {
		if !wanted(entry) {
			continue
		}
		if problem := os.Remove(entry.path); !errors.Is(problem, fs.ErrNotExist) {
			err = errors.Join(err, problem)
		}
		found = true
	}
	return found, err
}

// Names returns the nodes of sorted entries, each once.
func Names(entries []Entry) (names []string) {
	for _, entry := range entries {
		names = append(names, entry.Node)
	}
	return slices.Compact(names)
}

var nodeName = lazy.Compile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$`)

// CheckName admits only names that mean nothing else to a shell, to Slurm or in a URL.
func CheckName(node string) error {
	if !nodeName.Matches(node) {
		return errors.New("a node's name has only letters, digits, dots, dashes and underscores")
	}
	return nil
}
