package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/report"
)

// maxVariableBytes bounds the value of each variable, since Linux refuses to start a command with a very long one.
const maxVariableBytes = 8 << 10

// UserCommand is one call of a shell command that tells the user something, such as the command of --on-exit. The
// facts reach the command in variables and on its standard input, never in its text. They must have been redacted.
type UserCommand struct {
	Shell string
	// Timeout is 0 for no deadline.
	Timeout time.Duration
	// Document is written to the command's standard input, as JSON.
	Document any
	// Variables has the values by the variables' names.
	Variables map[string]any
}

// Run returns what the command has printed on both its streams. An error continues a sentence about the command.
func (c UserCommand) Run(ctx context.Context) (output string, err error) {
	ctx, cancel := proc.WithOptionalTimeout(ctx, c.Timeout)
	defer cancel()
	document, _ := json.Marshal(c.Document) // The documents hold nothing that JSON cannot encode.
	helper := proc.Helper{Shell: "exec 2>&1\n" + c.Shell, Stdin: bytes.NewReader(append(document, '\n'))}
	for name, value := range c.Variables {
		helper.Env = append(helper.Env, name+"="+secret.Cut(report.OneLine(fmt.Sprint(value)), maxVariableBytes))
	}
	printed, err := helper.Run(ctx)
	output = strings.TrimRight(string(printed), " \r\n")
	switch {
	case err == nil:
		return output, nil
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return output, fmt.Errorf("did not finish within --probe-timeout (%s)", report.Duration(c.Timeout))
	case ctx.Err() != nil:
		return output, errors.New("was ended, because stepwatch was told to exit")
	}
	return output, fmt.Errorf("ended with %w", err)
}
