package supervisor

import (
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

// exportMetrics makes a status the source of the metrics. It rewrites the metrics file, unless the last write of that
// file is still going on.
func (r *run) exportMetrics(status record.Status) {
	r.status.latest.Store(&status)
	if r.config.MetricsFile != "" && r.status.metricsFileLock.TryLock() {
		go func() {
			defer r.status.metricsFileLock.Unlock()
			r.guardReporting("writing the metrics", r.writeMetricsFile)
		}()
	}
}

// exportFinalMetrics says in the metrics file that the run is over.
func (r *run) exportFinalMetrics() {
	if r.config.MetricsFile == "" {
		return
	}
	status := r.currentStatus()
	status.State = record.Ended
	status.Ranks = nil
	status.ActionInSeconds = nil
	r.status.latest.Store(&status)
	guard.WithTimeout(flushTimeout, false, func() bool {
		r.status.metricsFileLock.Lock()
		defer r.status.metricsFileLock.Unlock()
		return r.guardReporting("writing the metrics", r.writeMetricsFile)
	})
}

func (r *run) metricsText() string {
	return report.Metrics(*r.status.latest.Load(), r.config.Cluster.Job)
}

// writeMetricsFile replaces the file whole, or leaves the file as it was. Unlike the record, the file is readable for
// all if the user's umask allows that, since an exporter runs as another user.
func (r *run) writeMetricsFile() {
	path := r.config.MetricsFile
	draft := fmt.Sprintf("%s.%d.new", path, os.Getpid())
	err := record.ReplaceByDraft(path, draft, []byte(r.metricsText()), 0o644)
	if err != nil && !r.status.metricsFileFailed {
		r.status.metricsFileFailed = true
		r.log.warn("warning: cannot write the metrics: " + err.Error())
	}
}

// serveMetrics serves the metrics until stop is called. It listens on a goroutine, because the address may be a name
// whose lookup blocks.
func (r *run) serveMetrics() (stop func()) {
	r.status.latest.Store(new(r.currentStatus()))
	if r.config.MetricsAddress == "" {
		return func() {}
	}
	server := &http.Server{
		Handler:           http.HandlerFunc(r.answerScrape),
		ReadHeaderTimeout: 10 * time.Second,
		WriteTimeout:      time.Minute,
	}
	listening := make(chan struct{})
	guard.Go("serving the metrics", func() {
		listener, err := net.Listen("tcp", r.config.MetricsAddress)
		close(listening)
		if err == nil {
			err = server.Serve(listener)
		}
		if !errors.Is(err, http.ErrServerClosed) {
			r.postWarning("warning: cannot serve the metrics: " + err.Error())
		}
	})
	// This short wait lets the job find the port open from its start.
	select {
	case <-listening:
	case <-time.After(time.Second):
	}
	return func() { server.Close() }
}

// goroutineMetric lets a leak in stepwatch be seen from outside.
const goroutineMetric = `# HELP go_goroutines The number of goroutines in stepwatch.
# TYPE go_goroutines gauge
go_goroutines %d
`

func (r *run) answerScrape(w http.ResponseWriter, _ *http.Request) {
	var metrics string
	if !r.guardReporting("serving the metrics", func() { metrics = r.metricsText() }) {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = fmt.Fprint(w, metrics, fmt.Sprintf(goroutineMetric, runtime.NumGoroutine()))
}
