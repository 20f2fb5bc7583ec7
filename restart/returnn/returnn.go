// Package returnn finds the epoch from which a RETURNN training could resume.
package returnn

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Training is what the hook reads from a running RETURNN's configuration.
type Training struct {
	// Model is the absolute path to which the epoch is appended, or empty if nothing is saved.
	Model  string `json:"model"`
	Epochs int    `json:"epochs"`
	// Unmanaged says why RETURNN's own manager would not restart it.
	Unmanaged string `json:"unmanaged"`
}

// resumable lists, for each backend, what must follow "MODEL.NNN" in the names of an epoch's files.
var resumable = [][]string{
	{".pt", ".opt.pt"},
	{".index"},
	{".orbax/_CHECKPOINT_METADATA", ".opt.orbax/_CHECKPOINT_METADATA"},
	{""},
}

// Latest returns the highest epoch that has all its files, or 0. It can hang on a file server.
func (t Training) Latest() (latest int) {
	dir, name := filepath.Split(t.Model)
	entries, _ := os.ReadDir(dir)
	for _, entry := range slices.Backward(entries) {
		rest, ours := strings.CutPrefix(entry.Name(), name+".")
		number, extension, _ := strings.Cut(strings.TrimPrefix(rest, "pretrain."), ".")
		epoch, err := strconv.Atoi(number)
		if !ours || err != nil || epoch <= latest || epoch > t.Epochs {
			continue
		}
		stem := dir + strings.TrimSuffix(entry.Name(), "."+extension)
		missing := func(suffix string) bool { _, err := os.Stat(stem + suffix); return err != nil }
		if slices.ContainsFunc(resumable, func(suffixes []string) bool { return !slices.ContainsFunc(suffixes, missing) }) {
			latest = epoch
		}
	}
	return latest
}
