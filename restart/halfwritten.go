package restart

// This file tells what belongs to a checkpoint that an attempt has left half written.

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/lazy"
)

// HalfWritten is a checkpoint that was being written when an attempt ended. It is a file or a folder.
type HalfWritten struct {
	Path string `json:"path"`
	// Size and Modified show whether the checkpoint has been written again since. For a folder they are the sum of the
	// sizes in it, and the newest time.
	Size     int64     `json:"size"`
	Modified time.Time `json:"modified"`
}

// HasSamePath reports whether both describe one checkpoint.
func (h HalfWritten) HasSamePath(other HalfWritten) bool { return h.Path == other.Path }

// checkpointFolder matches the name of a folder that holds one checkpoint and nothing else, such as checkpoint-500. Its
// groups are the name's beginning and the number.
var checkpointFolder = lazy.Compile(`(?i)^((?:checkpoint|ckpt|step|global_step|epoch|iter)[-_=]?)(\d+)$`)

// CheckpointRoot returns the folder of the checkpoint to which a file belongs, or the path itself if there is none.
func CheckpointRoot(path string) string {
	const maxDepth = 2 // DeepSpeed writes checkpoint-500/global_step500/FILE.
	root := path
	folder := path
	for range maxDepth {
		folder = filepath.Dir(folder)
		if checkpointFolder.Matches(filepath.Base(folder)) {
			root = folder
		}
	}
	return root
}

// PreviousCheckpointFolder returns the name that comes before a checkpoint's folder in the same series, or "".
func PreviousCheckpointFolder(name string, siblings []string) string {
	series, number := splitCheckpointFolder(name)
	var previous string
	previousNumber := -1
	for _, sibling := range siblings {
		siblingSeries, siblingNumber := splitCheckpointFolder(sibling)
		if series != "" && siblingSeries == series && siblingNumber < number && siblingNumber > previousNumber {
			previous = sibling
			previousNumber = siblingNumber
		}
	}
	return previous
}

func splitCheckpointFolder(name string) (series string, number int) {
	match := checkpointFolder().FindStringSubmatch(name)
	if match == nil {
		return "", 0
	}
	number, _ = strconv.Atoi(match[2])
	return match[1], number
}

// LacksStateFiles reports whether a checkpoint's folder has only some of the files that the folder before it has. Logs
// and results do not count, since a job may add them later, and nor does a best model.
func LacksStateFiles(names, namesInPrevious []string) bool {
	hasOtherFiles := slices.ContainsFunc(names, func(name string) bool {
		return stateFile.Matches(name) && !slices.Contains(namesInPrevious, name)
	})
	lacksFiles := slices.ContainsFunc(namesInPrevious, func(name string) bool {
		isState := stateFile.Matches(name) || filepath.Ext(name) == ".bin"
		return isState && !strings.Contains(name, "best") && !slices.Contains(names, name)
	})
	return lacksFiles && !hasOtherFiles
}

// HoldsOneCheckpoint reports whether a folder with these entries may be moved as one checkpoint. The folder that a
// script gives to torch.distributed.checkpoint may hold the script's other files too.
func HoldsOneCheckpoint(folder string, names []string) bool {
	isOtherFile := func(name string) bool {
		return filepath.Ext(name) != ".distcp" && !strings.Contains(name, ".metadata")
	}
	return checkpointFolder.Matches(filepath.Base(folder)) || !slices.ContainsFunc(names, isOtherFile)
}

var digits = lazy.Compile(`\d+`)

// DiffersOnlyInNumbers reports whether two different names belong to one series.
func DiffersOnlyInNumbers(name, other string) bool {
	return name != other && digits().ReplaceAllString(name, "0") == digits().ReplaceAllString(other, "0")
}
