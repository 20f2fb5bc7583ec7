package supervisor

import (
	"bytes"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"stepwatch/diagnose"
	"stepwatch/internal/procfs"
	"stepwatch/report"
	"stepwatch/supervisor/machine"
)

// logger writes stepwatch's own messages to stderr. With --verbose it adds an entry with JSON fields for each look
// and each decision. It never blocks, and is safe on any goroutine.
type logger struct {
	zap   *zap.Logger
	queue logQueue
}

// logQueue drops messages when it is full, which happens if nobody reads stderr.
type logQueue chan queuedMessage

// queuedMessage is a text to write, or else a channel to close once all earlier messages are written.
type queuedMessage struct {
	text    []byte
	flushed chan struct{}
}

func (q logQueue) Write(text []byte) (int, error) {
	select {
	case q <- queuedMessage{text: bytes.Clone(text)}:
	default:
	}
	return len(text), nil
}

// newLogger returns a logger that calls write, which may block, on a goroutine of its own.
func newLogger(write func([]byte), verbose bool) *logger {
	queue := make(logQueue, 256)
	go func() {
		for message := range queue {
			if message.flushed != nil {
				close(message.flushed)
			} else {
				write(message.text)
			}
		}
	}()
	level := zap.InfoLevel
	if verbose {
		level = zap.DebugLevel
	}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{
		NameKey:          "name",
		MessageKey:       "message",
		ConsoleSeparator: ": ",
		EncodeDuration:   zapcore.SecondsDurationEncoder,
	})
	core := zapcore.NewCore(encoder, zapcore.AddSync(queue), level)
	return &logger{zap: zap.New(core).Named("stepwatch"), queue: queue}
}

// flush waits until all messages are written, but no longer than flushTimeout.
func (l *logger) flush() {
	flushed := make(chan struct{})
	go func() { l.queue <- queuedMessage{flushed: flushed} }()
	select {
	case <-flushed:
	case <-time.After(flushTimeout):
	}
}

// warn prints a message as one line, without secrets.
func (l *logger) warn(message string) { l.zap.Warn(report.Plain(message)) }

// printBlock prints a headline with some lines below it. Package report has already made those lines fit to print.
func (l *logger) printBlock(headline, lines string) {
	l.zap.Warn(strings.TrimSuffix(report.Plain(headline)+"\n"+lines, "\n"))
}

func (l *logger) debug(message string, fields ...zap.Field) { l.zap.Debug(message, fields...) }

func (l *logger) verbose() bool { return l.zap.Core().Enabled(zap.DebugLevel) }

// jobText is a field for text that may quote the job. The field is left out if the text is empty.
func jobText(key, text string) zap.Field {
	if text == "" {
		return zap.Skip()
	}
	return zap.String(key, report.Plain(text))
}

// look logs what a look has found. The cause, the culprits and the summary hold if the job stays as it is.
func (l *logger) look(attempt int, look diagnose.Look, judgement diagnose.Judgement) {
	if !l.verbose() {
		return
	}
	activity, _ := judgement.Work.Activity.MarshalText()
	l.debug("look",
		zap.Int("attempt", attempt),
		zap.ByteString("activity", activity),
		jobText("work", judgement.Work.Reason),
		zap.String("cause", string(judgement.Diagnosis.Cause)),
		zap.Ints("culprits", judgement.Diagnosis.Culprits),
		jobText("summary", judgement.Diagnosis.Summary),
		zap.Int("nodes", len(look.Nodes)),
		zap.Reflect("host", procfs.ReadHostUsage()),
	)
}

// decision logs an effect of the machine, under the name "decision". A Look is left out, since its result has an entry.
func (l *logger) decision(effect machine.Effect) {
	log := func(name string, fields ...zap.Field) {
		l.debug("decision", append([]zap.Field{zap.String("effect", name)}, fields...)...)
	}
	switch e := effect.(type) {
	case machine.Check:
		log("check")
	case machine.Launch:
		log("launch", zap.Int("attempt", e.Attempt))
	case machine.Warn:
		fields := detectionFields(e.Detection)
		if e.Left > 0 {
			fields = append(fields, zap.Duration("action_in_seconds", e.Left))
		}
		log("warn", fields...)
	case machine.WarnBusy:
		log("warn", detectionFields(e.Detection)...)
	case machine.OpenIncident:
		log("open-incident", detectionFields(e.Detection)...)
	case machine.Kill:
		log("kill", zap.Bool("leftovers", e.Leftovers))
	case machine.Release:
		log("release")
	case machine.Probe:
		log("probe", zap.String("cause", string(e.Cause)))
	case machine.ReserveCordon:
		log("reserve-cordon")
	case machine.CloseIncident:
		action := zap.String("action", string(e.Decision.Action))
		log("close-incident", append(detectionFields(e.Detection), action, jobText("reason", e.Decision.Reason))...)
	case machine.SetAside:
		log("set-aside")
	case machine.SaveBeforeTimeLimit:
		log("save-before-time-limit")
	case machine.KillForRequeue:
		log("kill", zap.Bool("leftovers", false))
	case machine.EndAllocation:
		log("end-allocation", zap.Bool("requeues", e.Decision.NoRequeueReason == ""))
	case machine.Finish:
		log("finish", zap.Int("exit_code", e.Code))
	}
}

func detectionFields(detection machine.Detection) []zap.Field {
	return []zap.Field{
		zap.Int("attempt", detection.Attempt),
		zap.String("trigger", string(detection.Trigger)),
		zap.Duration("quiet_seconds", detection.Quiet.Round(time.Millisecond)),
	}
}
