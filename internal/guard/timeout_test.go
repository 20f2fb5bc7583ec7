package guard

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWithTimeoutFallsBackOnlyForLateWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if got := WithTimeout(time.Hour, "fallback", func() string { return "result" }); got != "result" {
			t.Errorf("prompt work gives %q", got)
		}
		hang := make(chan string)
		defer close(hang)
		if got := WithTimeout(time.Hour, "fallback", func() string { return <-hang }); got != "fallback" {
			t.Errorf("hung work gives %q", got)
		}
	})
}
