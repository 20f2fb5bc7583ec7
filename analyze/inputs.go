package analyze

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"stepwatch/analyze/stackdump"
	"stepwatch/internal/lazy"
	"stepwatch/launcher"
)

// maxFiles bounds the files of one call, so that a whole home directory is not read by mistake.
const maxFiles = 100_000

// input is a file to read.
type input struct {
	path string
	// isInFolder means that the user has named only a folder above the file, which may hold anything else too.
	isInFolder bool
}

// skippedExtensions end the names of the files that lie beside a job's logs, and may quote errors without being logs.
var skippedExtensions = strings.Fields(`
	.py .pyc .ipynb .sh .sbatch .slurm .c .cc .cpp .cu .h .go .md .rst .html .yaml .yml .toml .cfg .config .ini .rules
	.csv .tsv .patch .diff .pt .pth .ckpt .safetensors .bin .npy .npz .distcp`)

// listInputs replaces each folder with the files below it. A file that is named twice is listed once.
func listInputs(paths []string) ([]input, error) {
	var inputs []input
	listed := map[string]bool{}
	add := func(in input) {
		if !listed[filepath.Clean(in.path)] {
			listed[filepath.Clean(in.path)] = true
			inputs = append(inputs, in)
		}
	}
	for _, path := range paths {
		if info, err := os.Stat(path); path == "-" || err != nil || !info.IsDir() {
			add(input{path: path})
			continue
		}
		// The final separator makes the walk follow a link to a folder.
		err := filepath.WalkDir(path+string(filepath.Separator), func(name string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil:
				add(input{path: name, isInFolder: true}) // Reading it will fail too, and that is reported.
			case len(inputs) >= maxFiles:
				return fmt.Errorf("cannot read %s: it has more than %d files; name the job's files", path, maxFiles)
			case entry.IsDir() && strings.HasPrefix(entry.Name(), ".") && filepath.Clean(name) != filepath.Clean(path):
				return filepath.SkipDir
			case isRegularFile(name) && !slices.Contains(skippedExtensions, filepath.Ext(name)):
				add(input{path: filepath.Clean(name), isInFolder: true})
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return inputs, nil
}

// isRegularFile follows links. Opening a named pipe would wait for ever.
func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (in input) open() (*os.File, error) {
	if in.path == "-" {
		return os.Stdin, nil
	}
	opened, err := os.Open(in.path)
	return opened, errors.Unwrap(err) // The caller names the file.
}

var (
	// torchrunLog captures the local rank in the path of a log that "torchrun --log-dir" has written.
	torchrunLog = lazy.Compile(`(?:^|/)attempt_\d+/(\d{1,7})/std(?:out|err)\.log$`)
	// lastNumber captures the number at the end of a name such as "nccl_trace_3" or "dump3.json.gz".
	lastNumber = lazy.Compile(`(?:^|\D)(\d{1,6})(?:\.[a-z]+)*$`)
)

// rankInPath returns the rank in the name of the file, or else in the name of its folder. It may return
// launcher.NoRank.
func (in input) rankInPath() int {
	if match := torchrunLog().FindStringSubmatch(in.path); match != nil {
		rank, _ := strconv.Atoi(match[1])
		return rank
	}
	if rank := stackdump.RankIn(filepath.Base(in.path)); rank != launcher.NoRank {
		return rank
	}
	return stackdump.RankIn(filepath.Base(filepath.Dir(in.path)))
}

// numberInName returns the number with which the file's name ends, or launcher.NoRank. PyTorch names each flight
// recorder dump by putting the rank after a prefix of the user's choice.
func (in input) numberInName() int {
	match := lastNumber().FindStringSubmatch(filepath.Base(in.path))
	if match == nil {
		return launcher.NoRank
	}
	number, _ := strconv.Atoi(match[1])
	return number
}
