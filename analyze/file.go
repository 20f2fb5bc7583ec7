package analyze

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stepwatch/analyze/flightrecorder"
	"stepwatch/analyze/stackdump"
	"stepwatch/diagnose"
	"stepwatch/internal/lazy"
	"stepwatch/internal/optional"
	"stepwatch/joblog"
	"stepwatch/launcher"
	"stepwatch/record"
)

const (
	// maxWholeBytes bounds all that cannot be streamed: a pickle, a document in JSON, and a single line.
	maxWholeBytes = 32 << 20
	// sniffedBytes is how much of a file's start decides its format.
	sniffedBytes = 4096
)

// file is what one input holds. At most one of err, incident and recording is set, and the fields for a text are then
// empty.
type file struct {
	input
	// rank is the rank whose file this is, or launcher.NoRank.
	rank int
	err  error
	// isDamagedDump means that err is about a flight recorder dump. A rank that is killed may leave half of one.
	isDamagedDump bool
	// isBinary means that the file is not text, and is in no format that is known.
	isBinary bool

	incident  *record.Incident
	recording *diagnose.Recording
	dumps     []stackdump.Dump

	// errors are those that the job has not outlived, and lastOutlived is the last of the others, or nil.
	errors       []joblog.Error
	lastOutlived *joblog.Error
	lastStep     optional.Value[int64]
	loggedRanks  []int

	kernelFindings []diagnose.KernelFinding
	oomKill        string
}

func (f file) isLog() bool          { return len(f.errors) > 0 || f.lastOutlived != nil || f.lastStep.Set }
func (f file) hasKernelLines() bool { return len(f.kernelFindings) > 0 || f.oomKill != "" }

// noStackInFile is the problem of a rank whose file has nothing in it. A tool that hangs on a frozen process leaves
// such a file.
const noStackInFile = "its file holds no stack"

func readFile(rules *diagnose.Rules, in input) file {
	f := file{input: in, rank: in.rankInPath()}
	if err := f.read(rules); err != nil {
		return file{input: in, err: fmt.Errorf("cannot read %s: %w", in.path, err), isDamagedDump: f.isDamagedDump}
	}
	if f.rank == launcher.NoRank {
		return f
	}
	stackdump.NameRank(f.dumps, f.rank)
	// A rank's file without a stack means that the tool has hung on that rank, unless the file is named like a log.
	holdsNothing := len(f.dumps) == 0 && f.recording == nil && f.incident == nil && !f.isLog() && !f.hasKernelLines()
	if holdsNothing && !f.isBinary && !logName.Matches(f.path) {
		var unread stackdump.Dump
		unread.Rank = f.rank
		unread.Problem = noStackInFile
		f.dumps = []stackdump.Dump{unread}
	}
	return f
}

// These patterns tell the formats in JSON by their first keys.
var (
	recorderJSON = lazy.Compile(
		`^\s*\{\s*(?:"\w*version": *"[^"]*",\s*)*"(?:entries|pg_config|pg_status|nccl_comm_state)"`)
	incidentJSON = lazy.Compile(`^\s*\{\s*"format": *\d+,\s*"attempt"`)
	pySpyJSON    = lazy.Compile(`^\s*\[\s*\{\s*"(?:pid|active|frames|owns_gil|process_info|\w*thread_\w+)"`)
)

func (f *file) read(rules *diagnose.Rules) error {
	opened, err := f.open()
	if err != nil {
		return err
	}
	defer opened.Close()
	content, start := sniff(opened)
	if bytes.HasPrefix(start, []byte("\x1f\x8b")) {
		unpacked, err := gzip.NewReader(content)
		if err != nil {
			return err
		}
		content, start = sniff(unpacked)
	}
	// From protocol 2 on, a pickle begins with its protocol's number.
	if len(start) >= 2 && start[0] == 0x80 && start[1] >= 2 && start[1] <= 5 {
		return f.readRecorder(content, flightrecorder.ReadPickle)
	}

	content, start = sniff(transform.NewReader(content, unicode.BOMOverride(transform.Nop)))
	switch {
	case recorderJSON().Match(start):
		return f.readRecorder(content, flightrecorder.ReadJSON)
	case incidentJSON().Match(start):
		return f.readIncident(content)
	case pySpyJSON().Match(start):
		return f.readPySpyJSON(content)
	case bytes.IndexByte(start, 0) < 0 || logName.Matches(f.path):
		return f.readText(rules, content)
	}
	f.isBinary = true
	if f.isInFolder {
		return nil
	}
	// The file is not text, but it may be a tar file of texts.
	data, err := readWhole(content)
	if err != nil {
		return err
	}
	return f.readText(rules, bytes.NewReader(data))
}

// sniff returns the first bytes of a stream, and a reader for all of it. That reader also returns any error.
func sniff(stream io.Reader) (content io.Reader, start []byte) {
	buffered := bufio.NewReaderSize(stream, 64<<10)
	start, _ = buffered.Peek(sniffedBytes)
	return buffered, start
}

var errTooLarge = fmt.Errorf("it is larger than %d MiB, which is the limit for all but text files", maxWholeBytes>>20)

func readWhole(content io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(content, maxWholeBytes+1))
	if len(data) > maxWholeBytes {
		return nil, errTooLarge
	}
	return data, err
}

var logName = lazy.Compile(`\.(?:log|out|err|jsonl)(?:\.gz)?$`)

func (f *file) readRecorder(content io.Reader, decode func([]byte) (flightrecorder.Dump, error)) error {
	data, err := readWhole(content)
	if err != nil {
		return err
	}
	dump, err := decode(data)
	if errors.Is(err, flightrecorder.ErrNoDump) && f.isInFolder {
		return nil
	}
	if err != nil {
		f.isDamagedDump = true
		return err
	}
	for _, rank := range []int{dump.Rank(), stackdump.RankIn(filepath.Base(f.path)), f.numberInName(), f.rank} {
		if rank != launcher.NoRank {
			f.rank = rank
			f.recording = new(dump.Recording())
			return nil
		}
	}
	return errors.New("it is a flight recorder dump of an unknown rank; end its name with the rank, as in trace_3")
}

func (f *file) readIncident(content io.Reader) error {
	data, err := readWhole(content)
	if err != nil {
		return err
	}
	f.incident = &record.Incident{}
	return json.Unmarshal(data, f.incident)
}

func (f *file) readPySpyJSON(content io.Reader) error {
	data, err := readWhole(content)
	if err != nil {
		return err
	}
	f.dumps, err = stackdump.ReadPySpyJSON(bytes.NewReader(data))
	return err
}
