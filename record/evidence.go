package record

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// This file says where a run keeps its evidence. The contents belong to package supervisor/evidence.

// EvidenceExtension ends the name of every evidence file.
const EvidenceExtension = ".json.gz"

// endEvidence names the evidence of a run's end, if that end was no incident.
const endEvidence = "end"

// EncodeFunc returns the contents of an evidence file. A Writer calls it on its own goroutine.
type EncodeFunc func() ([]byte, error)

// SavePauseEvidence stores the evidence of a quiet period that the job has survived. Pauses are numbered from 1, and
// the pause with the number replaces is deleted, unless that is 0.
func (w *Writer) SavePauseEvidence(number, replaces int, encode EncodeFunc) {
	path := func(number int) string { return evidencePath(w.Dir(), fmt.Sprintf("pause-%04d", number)) }
	w.enqueueInRunDir(func() error {
		if replaces != 0 {
			_ = os.Remove(path(replaces))
		}
		return writeEvidence(path(number), encode)
	})
}

// SaveEndEvidence stores the evidence of a run that has ended without an incident.
func (w *Writer) SaveEndEvidence(encode EncodeFunc) {
	w.enqueueInRunDir(func() error { return writeEvidence(evidencePath(w.Dir(), endEvidence), encode) })
}

func evidencePath(runDir, name string) string {
	return filepath.Join(runDir, evidenceDir, name+EvidenceExtension)
}

// writeEvidence does not wait for the disk, because every run writes evidence as it exits. A file that a power
// cut has damaged fails its checksum.
func writeEvidence(path string, encode EncodeFunc) error {
	data, err := encode()
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if err != nil {
		return err
	}
	return replaceWithoutSync(path, data)
}

// EvidenceFile is a place where evidence should be.
type EvidenceFile struct {
	// Name is unique within a run, as in "incident-0001", "pause-0002" and "end".
	Name string
	// Path does not exist if the run's log tells of evidence that has been lost.
	Path string
}

// NoEvidenceError means that a record is readable, but holds nothing to replay.
type NoEvidenceError struct {
	Path   string
	Reason string
}

func (e *NoEvidenceError) Error() string {
	return fmt.Sprintf("there is no evidence to replay in %s: %s", e.Path, e.Reason)
}

// IsForReplay reports whether FindEvidence is the right reader for a path or a job id. It goes by the names of files
// alone.
func IsForReplay(path string) bool {
	path = cmp.Or(inDefaultPlace(path), path)
	name := filepath.Base(path)
	if isDir(path) {
		return holdsRecord(path)
	}
	if IsJobID(path) && !exists(path) || name == eventsFile || name == incidentFile {
		return true
	}
	isMistake := unpackedEvidence().MatchString(name) || archive().MatchString(name)
	return strings.HasSuffix(name, EvidenceExtension) || isMistake
}

// holdsRecord reports whether a folder is a run directory or a part of one, even if that has lost some of its files.
func holdsRecord(folder string) bool {
	return exists(filepath.Join(folder, eventsFile)) || exists(filepath.Join(folder, incidentFile)) ||
		filepath.Base(folder) == incidentsDir || len(incidentFolders(folder)) > 0 ||
		len(evidenceFilesIn(folder)) > 0 || len(evidenceFilesIn(filepath.Join(folder, evidenceDir))) > 0
}

// These patterns match what users pass by mistake, so that the error can name the remedy.
var (
	unpackedEvidence = lazy.Compile(`^(?:evidence|end|pause-\d+|incident-\d+)\.json$`)
	archive          = lazy.Compile(`\.(?:zip|tgz|tar\.\w+)$`) // A plain tar file of stack dumps can be read as text.
)

// FindEvidence lists the evidence of a run, of an incident or of a folder of evidence files. A run can be named by
// its log or its job's id, and an incident by its file. The path of an evidence file gives that file alone.
func FindEvidence(path string) ([]EvidenceFile, error) {
	if meansJob(path) {
		return findRunEvidence(path)
	}
	path = cmp.Or(inDefaultPlace(path), path)
	if _, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", path, errors.Unwrap(err))
	}
	path = filepath.Clean(path)
	switch name := filepath.Base(path); {
	case name == incidentFile:
		return findIncidentEvidence(filepath.Dir(path))
	case name == eventsFile, hasContent(filepath.Join(path, eventsFile)):
		return findRunEvidence(path)
	case !isDir(path) && archive().MatchString(name):
		return nil, fmt.Errorf("cannot read %s: it is an archive; unpack it, and name the folder", path)
	case !isDir(path):
		return []EvidenceFile{evidenceFileAt(path)}, nil
	case exists(filepath.Join(path, incidentFile)):
		return findIncidentEvidence(path)
	case name == incidentsDir:
		return FindEvidence(filepath.Dir(path))
	}
	// The folder holds evidence files, or is a run directory that has lost its log. A full disk can leave a log empty.
	files := slices.Concat(
		evidenceOfIncidents(incidentFolders(path)),
		evidenceFilesIn(filepath.Join(path, evidenceDir)),
		evidenceFilesIn(path),
	)
	if len(files) == 0 {
		return nil, fmt.Errorf("cannot read %s: it is not a run directory, and not the folder of an incident", path)
	}
	return files, nil
}

// hasContent is like exists, but false for an empty file.
func hasContent(path string) bool {
	if info, err := os.Stat(path); err == nil {
		return info.Size() > 0
	}
	return exists(path)
}

const storedWithoutEvidence = "it was written by a version of stepwatch that stored none"

func findIncidentEvidence(folder string) ([]EvidenceFile, error) {
	path := filepath.Join(folder, evidenceFile)
	if !exists(path) {
		return nil, &NoEvidenceError{folder, storedWithoutEvidence + ", or its " + evidenceFile + " has been lost"}
	}
	return []EvidenceFile{evidenceFileAt(path)}, nil
}

func findRunEvidence(name string) ([]EvidenceFile, error) {
	run, err := Read(name)
	if err != nil {
		return nil, err
	}
	if run.EvidenceFormat == 0 {
		return nil, &NoEvidenceError{run.Dir, storedWithoutEvidence}
	}
	// What the log tells of is listed even if its file has gone, so that the loss is reported.
	var folders []string
	for number := 1; number <= run.decisions; number++ {
		folders = append(folders, incidentFolder(run.Dir, number))
	}
	for _, folder := range incidentFolders(run.Dir) {
		if !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	files := append(evidenceOfIncidents(folders), evidenceFilesIn(filepath.Join(run.Dir, evidenceDir))...)
	endPath := evidencePath(run.Dir, endEvidence)
	if run.ExitCode != nil && run.endedUndecided && !exists(endPath) {
		files = append(files, evidenceFileAt(endPath))
	}
	if len(files) > 0 {
		return files, nil
	}
	if run.ExitCode == nil {
		const reason = "the run has had no incident and no long pause, and has no recorded end; " +
			"if its job is hanging now, use stepwatch dump, or stepwatch restart to store the evidence"
		return nil, &NoEvidenceError{run.Dir, reason}
	}
	return nil, &NoEvidenceError{run.Dir, "the run has had no incident and no long pause, and none was kept of its end"}
}

func evidenceOfIncidents(folders []string) []EvidenceFile {
	var files []EvidenceFile
	for _, folder := range folders {
		files = append(files, evidenceFileAt(filepath.Join(folder, evidenceFile)))
	}
	return files
}

// evidenceFilesIn lists a folder in the order of a run's own list: by name, but with the end of the run last.
func evidenceFilesIn(dir string) []EvidenceFile {
	entries, _ := os.ReadDir(dir)
	var files []EvidenceFile
	for _, entry := range entries {
		// Archives that were made on macOS hold a hidden twin of each file.
		if strings.HasSuffix(entry.Name(), EvidenceExtension) && !strings.HasPrefix(entry.Name(), ".") {
			files = append(files, evidenceFileAt(filepath.Join(dir, entry.Name())))
		}
	}
	if i := slices.IndexFunc(files, func(file EvidenceFile) bool { return file.Name == endEvidence }); i >= 0 {
		end := files[i]
		files = append(slices.Delete(files, i, i+1), end)
	}
	return files
}

func evidenceFileAt(path string) EvidenceFile {
	name := strings.TrimSuffix(filepath.Base(path), EvidenceExtension)
	if filepath.Base(path) == evidenceFile {
		absolute, _ := filepath.Abs(path)
		name = "incident-" + filepath.Base(filepath.Dir(absolute))
	}
	return EvidenceFile{Name: name, Path: path}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil || errors.Is(err, fs.ErrPermission) // Reading the file will then name the real problem.
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
