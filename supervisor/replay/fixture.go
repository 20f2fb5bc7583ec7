package replay

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/supervisor/evidence"
)

// wantFile is the file of a fixture that says what its evidence should come to. For each evidence file it has a line
// "name: outcome", which a person corrects if the run was wrong. The indented lines below that are the replay's
// details, which the test rewrites with -update.
const wantFile = "want.txt"

// WriteFixture makes a test case in dir, which must be new or empty. The case holds anonymised copies of the
// evidence files, and expects the outcomes that the run came to. A file that cannot be read or anonymised is left
// out, and leftOut says why.
func WriteFixture(rules *diagnose.Rules, dir string, sources []record.EvidenceFile) (leftOut []error, err error) {
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		return nil, fmt.Errorf("cannot write a fixture into %s: the folder is not empty; name a new folder", dir)
	}
	contents := map[string][]byte{}
	var want strings.Builder
	anonymiser := evidence.NewAnonymiser()
	for _, source := range sources {
		data, result, err := anonymisedCopy(rules, anonymiser, source.Path)
		if err != nil {
			leftOut = append(leftOut, err)
			continue
		}
		contents[source.Name+record.EvidenceExtension] = data
		want.WriteString(wantEntry(source.Name, result.Recorded.String(), result))
	}
	if len(contents) == 0 {
		return leftOut, errors.New("cannot write a fixture: none of the evidence files could be used")
	}
	contents[wantFile] = []byte(want.String())

	if err := writeFiles(dir, contents); err != nil {
		return leftOut, fmt.Errorf("cannot write the fixture: %w", err)
	}
	return leftOut, nil
}

func writeFiles(dir string, contentsByName map[string][]byte) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for name, data := range contentsByName {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// anonymisedCopy returns the encoded copy of an evidence file, and the result of replaying that copy.
func anonymisedCopy(rules *diagnose.Rules, anonymiser *evidence.Anonymiser, path string) ([]byte, Result, error) {
	expected, err := FromFile(rules, path)
	if err != nil {
		return nil, Result{}, err
	}
	original, err := evidence.Read(path)
	if err != nil {
		return nil, Result{}, err
	}
	var result Result
	var data []byte
	anonymised, err := anonymiser.Anonymise(original)
	if err == nil {
		result = FromEvidence(rules, anonymised)
		data, err = anonymised.Encode()
	}
	if err == nil && result.Outcome.String() != expected.Outcome.String() {
		err = errors.New("its outcome changes when the names of its hosts and folders are replaced")
	}
	if err != nil {
		return nil, Result{}, fmt.Errorf("cannot anonymise %s: %w", path, err)
	}
	return data, result, nil
}

// wantEntry returns the lines of wantFile for one evidence file.
func wantEntry(name, outcome string, result Result) string {
	_, details, _ := strings.Cut(result.Text(name), "\n")
	entry := name + ": " + outcome + "\n"
	for line := range strings.Lines(details) {
		entry += "\t" + line
	}
	return entry
}
