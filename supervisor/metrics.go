package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/record"
	"stepwatch/report"
)

func (s *supervisor) export(status record.Status) {
	s.audience.latest.Store(&status)
	if path := s.config.MetricsFile; path != "" && s.audience.writing.TryLock() {
		go func() {
			defer s.audience.writing.Unlock()
			s.guardReport("writing the metrics", func() { s.writeMetrics(path) })
		}()
	}
}

// exportEnd says in the metrics' file that the run is over.
func (s *supervisor) exportEnd() {
	if s.config.MetricsFile == "" {
		return
	}
	status := s.status()
	status.State, status.Ranks, status.ActionInSeconds = record.Ended, nil, nil
	s.audience.latest.Store(&status)
	guard.WithTimeout(flushPatience, false, func() bool {
		s.audience.writing.Lock()
		defer s.audience.writing.Unlock()
		return s.guardReport("writing the metrics", func() { s.writeMetrics(s.config.MetricsFile) })
	})
}

// writeMetrics leaves the file readable, since an exporter runs as another user.
func (s *supervisor) writeMetrics(path string) {
	draft := fmt.Sprintf("%s.%d.new", path, os.Getpid())
	err := os.WriteFile(draft, []byte(report.Metrics(*s.audience.latest.Load(), s.config.Job)), 0o644)
	if err = cmp.Or(err, os.Rename(draft, path)); err != nil && !s.audience.failed {
		s.audience.failed = true
		_ = os.Remove(draft)
		s.log.Warn(report.Plain("warning: cannot write the metrics: " + err.Error()))
	}
}

// serveMetrics serves the metrics until stop is called. It listens on a goroutine, because the
// address may be a name whose lookup blocks.
func (s *supervisor) serveMetrics() (stop func()) {
	s.audience.latest.Store(new(s.status()))
	if s.config.MetricsAddress == "" {
		return func() {}
	}
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, Handler: http.HandlerFunc(s.answerScrape)}
	listening := make(chan struct{})
	guard.Go("serving the metrics", func() {
		listener, err := net.Listen("tcp", s.config.MetricsAddress)
		close(listening)
		if err == nil {
			err = server.Serve(listener)
		}
		if !errors.Is(err, http.ErrServerClosed) {
			s.tell("warning: cannot serve the metrics: " + err.Error())
		}
	})
	select {
	case <-listening: // the job finds the port open from its start
	case <-time.After(time.Second):
	}
	return func() { server.Close() }
}

func (s *supervisor) answerScrape(w http.ResponseWriter, _ *http.Request) {
	var metrics string
	if !s.guardReport("serving the metrics", func() { metrics = report.Metrics(*s.audience.latest.Load(), s.config.Job) }) {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = fmt.Fprintf(w, "%s# HELP go_goroutines Those of stepwatch.\n# TYPE go_goroutines gauge\ngo_goroutines %d\n", metrics, runtime.NumGoroutine())
}
