package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/probes/gpu"
)

const (
	kernelLogPeriod = 500 * time.Millisecond
	// maxWatcherSilence is how long the watcher may send no survey before the user is warned.
	maxWatcherSilence = time.Minute
)

// startWatcher starts the watcher, a child process that reports NVML's surveys and Xid events until ctx ends. It
// returns the first survey. If that survey has a problem, or does not come before startup ends, the watcher is stopped.
func (m *Monitor) startWatcher(ctx, startup context.Context) gpu.Inventory {
	ctx, stop := context.WithCancel(ctx)
	firstSurvey := make(chan gpu.Inventory, 1)
	go func() {
		defer stop()
		m.runWatcher(ctx, firstSurvey)
	}()
	select {
	case survey := <-firstSurvey:
		if survey.Problem != nil {
			stop()
		}
		return survey
	case <-startup.Done():
		stop()
		return gpu.FailedSurvey(startup.Err())
	}
}

// runWatcher takes in the watcher's updates until the watcher ends. It sends exactly one value on firstSurvey.
func (m *Monitor) runWatcher(ctx context.Context, firstSurvey chan<- gpu.Inventory) {
	surveyed := false
	err := m.gpus.watch(ctx, func(update gpu.WatchUpdate) {
		guard.Run("watching the GPUs", func() { m.handleUpdate(update) })
		if update.Inventory != nil && !surveyed {
			firstSurvey <- *update.Inventory
			surveyed = true
		}
	})

	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.surveyedAt = time.Time{}
	endedOnPurpose := ctx.Err() != nil || errors.Is(err, io.EOF) || proc.HelperDiedOfTERM(err)
	if !surveyed {
		firstSurvey <- gpu.FailedSurvey(err)
	} else if !endedOnPurpose {
		m.state.warnings.once(unwatchedWarning, fmt.Sprint("the GPUs are no longer watched: ", err))
	}
}

func (m *Monitor) handleUpdate(update gpu.WatchUpdate) {
	m.locked(func() {
		if update.Inventory != nil {
			m.state.recordSurvey(*update.Inventory, time.Now())
		} else {
			m.state.recordNVMLXid(update.UUID, update.Xid, time.Now())
		}
	})
	m.findFatalFault()
}

// followKernelLog polls the kernel's log until ctx ends, and then closes the log.
func (m *Monitor) followKernelLog(ctx context.Context) {
	ticker := time.NewTicker(kernelLogPeriod)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
		guard.Run("reading the kernel's log", func() {
			m.locked(m.readKernelLogLocked)
			m.warnIfWatcherIsSilent()
			m.findFatalFault()
		})
	}
	m.locked(func() { m.kernelLog.Close() })
}

// readKernelLogLocked takes in the new entries of the kernel's log. The caller must hold the lock.
func (m *Monitor) readKernelLogLocked() {
	if m.kernelLog == nil {
		return
	}
	needsTopology := m.state.recordLogEntries(m.kernelLog.Read(), time.Now())
	if needsTopology {
		guard.Go("asking how the GPUs are connected", m.readTopology)
	}
}

func (m *Monitor) warnIfWatcherIsSilent() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last := m.state.surveyedAt; !last.IsZero() && time.Since(last) > maxWatcherSilence {
		m.state.warnings.once(silentNVMLWarning, "NVML has stopped answering, so the health of the GPUs is unknown")
	}
}

// findFatalFault rates the current faults. A rating may need the number of ranks that have loaded CUDA. Those ranks are
// counted without the lock, since counting can take seconds.
func (m *Monitor) findFatalFault() {
	var attempt *attemptState
	var needsCount bool
	m.locked(func() {
		attempt = m.state.attempt
		needsCount = m.state.rateFaults(notCounted)
	})
	if !needsCount {
		return
	}
	cudaRanks := attempt.job.UsingCUDA()
	m.locked(func() {
		if m.state.attempt == attempt {
			m.state.rateFaults(cudaRanks)
		}
	})
}
