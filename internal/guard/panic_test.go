package guard

import (
	"regexp"
	"testing"
	"time"
)

func TestCatchNamesTheTaskAndTheLine(t *testing.T) {
	var missing *struct{ Host string }
	err := Catch("looking", func() { missing.Host = "n1" })
	want := regexp.MustCompile(`^internal error while looking: .*nil pointer dereference \(guard/panic_test.go:11\)$`)
	if err == nil || !want.MatchString(err.Error()) {
		t.Errorf("got %v", err)
	}
	err = Catch("looking", func() {})
	if err != nil {
		t.Errorf("work that finished gave %v", err)
	}
}

func TestGuardWarnsOnceForEachTask(t *testing.T) {
	var warnings []string
	ReportPanics(func(message string) { warnings = append(warnings, message) })
	for _, task := range []string{"looking", "looking", "reporting"} {
		if Run(task, func() { panic("bug") }) {
			t.Error("work that panicked counts as finished")
		}
	}
	if len(warnings) != 2 {
		t.Errorf("got the warnings %q", warnings)
	}
}

func TestWithinFallsBackAtOnceAfterAPanic(t *testing.T) {
	ReportPanics(func(string) {})
	got := WithTimeout(time.Hour, "fallback", func() string { panic("bug") })
	if got != "fallback" {
		t.Errorf("got %q", got)
	}
}
