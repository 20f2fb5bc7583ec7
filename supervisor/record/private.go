package record

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/probes"
)

var (
	secretName = probes.Lazy(`(?i)TOKEN|SECRET|PASSW|CREDENTIAL|WEBHOOK|(?:API|ACCESS|PRIVATE)_?KEY|_KEY$`)
	// harmless matches values that are settings or places, which would be missed in stacks and messages.
	harmless = probes.Lazy(`^(?:.{0,7}|/.*|[\d.]+|[a-z]+)$`)
)

var secrets = sync.OnceValue(func() (values [][]byte) {
	for _, entry := range os.Environ() {
		if name, value, _ := strings.Cut(entry, "="); len(value) >= 8 && mayBeSecret(name) && !harmless.Matches(value) {
			escaped, _ := json.Marshal(value)
			values = append(values, escaped[1:len(escaped)-1], []byte(value))
		}
	}
	return values
})

var concealed []byte

// Conceal adds a secret of our own. It must be called before anything is written.
func Conceal(secret string) { concealed = []byte(secret) }

// mayBeSecret spares most starts the compiling of the patterns.
func mayBeSecret(name string) bool {
	upper := strings.ToUpper(name)
	return slices.ContainsFunc([]string{"TOKEN", "SECRET", "PASSW", "CRED", "WEBHOOK", "KEY"}, func(part string) bool { return strings.Contains(upper, part) }) &&
		secretName.Matches(name)
}

// Redact takes the values of the environment's secrets out of text or JSON. They get there through
// command lines and through the job's output.
func Redact(data []byte) []byte {
	for _, secret := range append(slices.Clip(secrets()), concealed) {
		if len(secret) > 0 {
			data = bytes.ReplaceAll(data, secret, []byte("[redacted]"))
		}
	}
	return data
}

// Once the default place has more than mostRuns, the oldest are removed down to keptRuns, but none that
// has changed within a day: it may be running.
const (
	mostRuns = 550
	keptRuns = 500
)

func prune(runs string) {
	entries, _ := os.ReadDir(runs)
	if len(entries) <= mostRuns {
		return
	}
	changed := map[string]time.Time{}
	for _, entry := range entries {
		dir := filepath.Join(runs, entry.Name())
		log, _ := locate(dir)
		for _, path := range []string{log, filepath.Join(filepath.Dir(log), statusFile)} {
			if info, err := os.Stat(path); err == nil && entry.IsDir() && info.ModTime().After(changed[dir]) {
				changed[dir] = info.ModTime()
			}
		}
	}
	jobs, _ := os.ReadDir(filepath.Join(filepath.Dir(runs), "jobs"))
	for _, job := range jobs {
		forget(filepath.Join(filepath.Dir(runs), "jobs", job.Name()))
	}
	oldest := slices.SortedFunc(maps.Keys(changed), func(a, b string) int { return changed[a].Compare(changed[b]) })
	for _, dir := range oldest[:max(len(oldest)-keptRuns, 0)] {
		if time.Since(changed[dir]) > 24*time.Hour {
			_ = os.RemoveAll(dir)
		}
	}
}
