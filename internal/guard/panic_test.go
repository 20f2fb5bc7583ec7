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

func TestRunWarnsOnceForEachTask(t *testing.T) {
	var messages []string
	ReportPanics(func(message string) { messages = append(messages, message) })
	for _, task := range []string{"looking", "looking", "reporting"} {
		if Run(task, func() { panic("bug") }) {
			t.Error("work that panicked counts as finished")
		}
	}
	if len(messages) != 2 {
		t.Errorf("got the warnings %q", messages)
	}
}

func TestWithTimeoutFallsBackAtOnceAfterAPanic(t *testing.T) {
	ReportPanics(func(string) {})
	got := WithTimeout(time.Hour, "fallback", func() string { panic("bug") })
	if got != "fallback" {
		t.Errorf("got %q", got)
	}
}
