package supervisor

import (
	"bytes"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"stepwatch/supervisor/output"
)

// messageQueue never blocks its writer: if nobody reads our stderr, messages are dropped.
type messageQueue chan []byte

func (q messageQueue) Write(message []byte) (int, error) {
	select {
	case q <- bytes.Clone(message):
	default:
	}
	return len(message), nil
}

// newLog returns the logger for our messages, and a function that waits for them to be written.
func newLog(sink *output.Sink, verbose bool) (log *zap.SugaredLogger, flush func(patience time.Duration)) {
	queue, flushed := make(messageQueue, 256), make(chan struct{})
	go func() {
		for message := range queue {
			if message == nil {
				close(flushed)
				return
			}
			sink.WriteMessage(message)
		}
	}()
	level := zap.InfoLevel
	if verbose {
		level = zap.DebugLevel
	}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{NameKey: "name", MessageKey: "message", ConsoleSeparator: ": "})
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(queue), level)).Named("stepwatch").Sugar(), func(patience time.Duration) {
		go func() { queue <- nil }()
		select {
		case <-flushed:
		case <-time.After(patience):
		}
	}
}
