package returnn

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestLatestEpochWithACompleteCheckpoint(t *testing.T) {
	const orbaxFiles = `m[1].004.orbax/_CHECKPOINT_METADATA m[1].004.opt.orbax/_CHECKPOINT_METADATA
		m[1].005.orbax/_CHECKPOINT_METADATA m[1].005.opt.orbax/half`
	// The model's name has brackets, which would have a special meaning in a glob pattern.
	tests := []struct {
		files string
		want  int
	}{
		{"", 0},
		{"m[1].001.pt m[1].001.opt.pt m[1].002.pt", 1},
		{"m[1].002.pt m[1].002.opt.pt.tmp_write", 0},
		{"m[1].999.index m[1].1000.index m[1].2001.index", 1000},
		{"m[1].pretrain.003.index other.009.index", 3},
		{orbaxFiles, 4},
	}
	for _, test := range tests {
		dir := t.TempDir()
		for name := range strings.FieldsSeq(test.files) {
			_ = os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755)
			_ = os.WriteFile(filepath.Join(dir, name), nil, 0o644)
		}
		training := Training{Model: dir + "/m[1]", Epochs: 2000}
		if got := training.LatestEpoch(); got != test.want {
			t.Errorf("%q gives epoch %d, want %d", test.files, got, test.want)
		}
	}
}
