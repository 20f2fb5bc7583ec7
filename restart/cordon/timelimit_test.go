package cordon

import (
	"context"
	"testing"
	"time"
)

func TestReadTimeLimit(t *testing.T) {
	read := func(fields string) (TimeLimit, error) {
		show := func(context.Context, ...string) (string, error) {
			return "JobId=7 JobName=TimeLimit=1\n" + fields, nil
		}
		return slurmClient{runOnce: show}.readTimeLimit(t.Context(), "7")
	}
	for fields, want := range map[string]TimeLimit{
		"JobState=RUNNING RunTime=23:30:09 TimeLimit=2-00:00:00": {
			Limit: 48 * time.Hour, Left: 24*time.Hour + 29*time.Minute + 51*time.Second, IsRunning: true,
		},
		"JobState=RUNNING RunTime=00:00:08 TimeLimit=UNLIMITED": {IsRunning: true},
		"JobState=COMPLETING Reason=TimeLimit RunTime=00:01:20 TimeLimit=00:01:00": {
			Limit: time.Minute, Left: -20 * time.Second, TimedOut: true,
		},
	} {
		if got, err := read(fields); got != want || err != nil {
			t.Errorf("%s gives %+v and %v, want %+v", fields, got, err, want)
		}
	}
	if _, err := read("RunTime=INVALID TimeLimit=00:01:00"); err == nil {
		t.Error("a run time that is no time gives no error")
	}
}
