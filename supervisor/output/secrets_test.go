package output

import (
	"io"
	"strings"
	"testing"

	"stepwatch/internal/secret"
)

func TestNoLimitLeavesAPartOfASecret(t *testing.T) {
	const invented = "QZXJKVWYQQZZXXJJKKVV"
	secret.ForThisProcess().Learn(invented)
	padding := func(length int) string { return strings.Repeat(".", length) }
	for inside := 1; inside < len(invented); inside++ {
		for limit, text := range map[string]string{
			"the kept length":  padding(maxKeptLength-inside) + invented + "\n",
			"the longest line": padding(maxPieceLength-inside) + invented + "\n",
			"a flood":          padding(floodThreshold) + invented + padding(maxKeptLength-inside-1) + "\n",
		} {
			watcher := NewWatcher(nil)
			_, _ = io.WriteString(watcher.Stream(), text)
			tail, _ := watcher.Lines()
			kept := strings.Trim(tail[len(tail)-1].Text, ".")
			if kept != secret.Marker {
				t.Errorf("%s, %d bytes into the secret, leaves %q", limit, inside, kept)
			}
		}
	}
}
