package supervisor

import (
	"bytes"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"stepwatch/supervisor/output"
)

// message is a text to write, or a channel to close once all before it is written.
type message struct {
	text    []byte
	flushed chan struct{}
}

// messageQueue never blocks its writer: if nobody reads our stderr, messages are dropped.
type messageQueue chan message

func (q messageQueue) Write(text []byte) (int, error) {
	select {
	case q <- message{text: bytes.Clone(text)}:
	default:
	}
	return len(text), nil
}

// newLog returns the logger for our messages, and a function that waits for them to be written.
func newLog(sink *output.Sink, verbose bool) (log *zap.SugaredLogger, flush func(patience time.Duration)) {
	queue := make(messageQueue, 256)
	go func() {
		for m := range queue {
			if m.flushed != nil {
				close(m.flushed)
			} else {
				sink.WriteMessage(m.text)
			}
		}
	}()
	level := zap.InfoLevel
	if verbose {
		level = zap.DebugLevel
	}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{NameKey: "name", MessageKey: "message", ConsoleSeparator: ": "})
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(queue), level)).Named("stepwatch").Sugar(), func(patience time.Duration) {
		flushed := make(chan struct{})
		go func() { queue <- message{flushed: flushed} }()
		select {
		case <-flushed:
		case <-time.After(patience):
		}
	}
}
