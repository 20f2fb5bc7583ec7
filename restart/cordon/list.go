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

	"stepwatch/probes"
	"stepwatch/record"
)

// entryFormat is the version of the stored entries. It changes only if an old reader would misread a new entry.
const entryFormat = 1

// Entry records one cordon of one node.
type Entry struct {
	Format int    `json:"format"`
	Node   string `json:"node"`
	// Time is when the node was cordoned.
	Time time.Time `json:"time"`
	// Expires is zero for an entry that stays until the user clears it.
	Expires time.Time `json:"expires,omitzero"`
	// Reason is a message for the user.
	Reason string `json:"reason"`
	// Evidence holds the unhealthy findings about the node.
	Evidence []probes.Finding `json:"evidence"`
	// Job is the name of the job that cordoned the node.
	Job string `json:"job,omitempty"`
	// Run is the run directory that holds the incident.
	Run string `json:"run,omitempty"`

	// path is the file from which the entry was read.
	path string
}

func (e Entry) expired() bool { return !e.Expires.IsZero() && time.Now().After(e.Expires) }

// List is the user's list of cordoned nodes. Its value is the path of the user's state directory.
//
// Each entry is a file of its own that never changes, so any number of jobs can write at once, even on a file system
// without locks.
type List string

// UserList returns the list of the current user.
func UserList() (List, error) {
	state, err := record.StateDir()
	return List(state), err
}

func (l List) dir() string { return filepath.Join(string(l), "nodes") }

// Add stores an entry, and removes the entries that have expired.
func (l List) Add(entry Entry) error {
	entry.Format = entryFormat
	name := entry.Time.UTC().Format("20060102-150405-") + rand.Text()[:12] + ".json"
	data, err := json.MarshalIndent(record.Redacted(entry), "", " ")
	if err == nil {
		err = record.WriteAtomically(filepath.Join(l.dir(), name), data)
	}
	if err != nil {
		return fmt.Errorf("cannot add %s to the node list: %w", entry.Node, err)
	}
	_, _ = l.removeIf(Entry.expired)
	return nil
}

// Entries returns the entries that have not expired, sorted by node and then by time. A file that cannot be read is
// named in the error and left as it is, and the other entries are still returned.
func (l List) Entries() ([]Entry, error) {
	entries, err := l.readAll()
	return slices.DeleteFunc(entries, Entry.expired), err
}

// readAll is like Entries, but includes the expired entries.
func (l List) readAll() ([]Entry, error) {
	entries := []Entry{}
	files, problems := os.ReadDir(l.dir())
	if errors.Is(problems, fs.ErrNotExist) {
		return entries, nil
	}
	for _, file := range files {
		if strings.HasPrefix(file.Name(), ".") || filepath.Ext(file.Name()) != ".json" {
			continue
		}
		path := filepath.Join(l.dir(), file.Name())
		entry, err := readEntry(path)
		switch {
		case errors.Is(err, fs.ErrNotExist): // Another job has just removed the file.
		case err != nil:
			problems = errors.Join(problems, fmt.Errorf("cannot read %s: %w", path, err))
		default:
			entries = append(entries, entry)
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), a.Time.Compare(b.Time))
	})
	return entries, problems
}

func readEntry(path string) (Entry, error) {
	entry := Entry{path: path}
	err := record.ReadJSON(path, &entry)
	switch {
	case entry.Format > entryFormat: // This case comes first, because a newer format may well fail to decode.
		return Entry{}, fmt.Errorf("it has format %d, which needs a newer stepwatch", entry.Format)
	case err != nil:
		return Entry{}, err
	case CheckNodeName(entry.Node) != nil:
		return Entry{}, fmt.Errorf("%q is not the name of a node", entry.Node)
	}
	return entry, nil
}

// Clear takes a node off the list. The node then no longer counts against the limit of any job that cordoned it.
func (l List) Clear(node string) (found bool, err error) {
	l.freeSlots(node)
	return l.removeIf(func(entry Entry) bool { return entry.Node == node })
}

func (l List) removeIf(matches func(Entry) bool) (found bool, problems error) {
	entries, _ := l.readAll()
	for _, entry := range entries {
		if !matches(entry) {
			continue
		}
		if err := os.Remove(entry.path); !errors.Is(err, fs.ErrNotExist) {
			problems = errors.Join(problems, err)
		}
		found = true
	}
	return found, problems
}

// NodeNames returns the name of each node once. The entries must be sorted by node.
func NodeNames(entries []Entry) []string {
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Node)
	}
	return slices.Compact(names)
}
