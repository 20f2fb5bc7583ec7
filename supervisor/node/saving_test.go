package node

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"stepwatch/restart"
)

func TestWaitForASave(t *testing.T) {
	for _, test := range []struct {
		name string
		// The checkpoint grows until growsFor has passed, and stays open until openFor has passed.
		growsFor, openFor time.Duration
		timeout           time.Duration
		wantSeconds       int
		wantWarnings      int
	}{
		{name: "no save"},
		{name: "a long save", growsFor: time.Minute, openFor: time.Minute, wantSeconds: 60, wantWarnings: 1},
		{name: "a stuck save", growsFor: 5 * time.Second, openFor: time.Hour, wantSeconds: 15, wantWarnings: 1},
		{
			name: "a save that outlasts --save-timeout", growsFor: time.Hour, openFor: time.Hour, timeout: time.Minute,
			wantSeconds: 60, wantWarnings: 1,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				warnings := 0
				waiter := saveWaiter{
					policy: restart.SaveWait{Began: began, Timeout: test.timeout},
					warn:   func(error) { warnings++ },
					readOffsets: func() map[string]int64 {
						if time.Since(began) >= test.openFor {
							return nil
						}
						return map[string]int64{"/model.pt": int64(min(time.Since(began), test.growsFor))}
					},
				}
				waiter.wait() // before TERM
				waiter.wait() // before KILL
				seconds := int(time.Since(began).Seconds())
				if seconds != test.wantSeconds || warnings != test.wantWarnings {
					t.Errorf("the waits took %d s, and gave %d warnings", seconds, warnings)
				}
			})
		})
	}
}

func TestCheckpointPatternsAreResolvedAsInProc(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	failOnError(t, err)
	t.Chdir(dir)
	failOnError(t, os.Mkdir("scratch", 0o700))
	failOnError(t, os.Symlink("scratch", "out"))
	got := resolvePatterns([]string{"*.pt", "out/run-*/model"})
	if want := []string{dir + "/*.pt", dir + "/scratch/run-*/model"}; !slices.Equal(got, want) {
		t.Errorf("the patterns are %v, want %v", got, want)
	}
}
