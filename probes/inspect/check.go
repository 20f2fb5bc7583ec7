package inspect

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes"
	"stepwatch/probes/host"
)

// maxCheckOutput bounds the part of a check's last line that goes into its finding.
const maxCheckOutput = 300

// RunUserCheck runs a user's --check command. The exit code 0 means healthy, 1 means unhealthy, and any other end means
// unknown. The command's last line of output goes into the message.
func RunUserCheck(ctx context.Context, command string) probes.Finding {
	// A check may call "stepwatch probe". The empty variable keeps that call from running the checks again without end.
	output, err := proc.Helper{Shell: "exec 2>&1\n" + command, Env: []string{"STEPWATCH_CHECK="}}.Run(ctx)
	return checkFinding(command, string(output), err)
}

func checkFinding(command, output string, err error) probes.Finding {
	finding := probes.Finding{Check: host.UserCheck, Verdict: probes.Unknown, Reason: "check-unclear"}
	outcome := fmt.Sprint("ended with ", err)
	switch {
	case err == nil:
		finding.Verdict = probes.Healthy
		finding.Reason = "ok"
		outcome = "passed"
	case proc.HelperExitCode(err) == 1:
		finding.Verdict = probes.Unhealthy
		finding.Reason = "check-failed"
		outcome = "failed"
	case errors.Is(err, context.DeadlineExceeded):
		finding.Reason = "timeout"
		outcome = "did not finish within --probe-timeout"
	}
	finding.Message = fmt.Sprintf("--check %q %s", secret.ForThisProcess().RedactCommand([]string{command})[0], outcome)
	output = strings.TrimSpace(output)
	if output != "" {
		lastLine := output[strings.LastIndexByte(output, '\n')+1:]
		finding.Message += ": " + strings.ToValidUTF8(secret.Redact(secret.Cut(lastLine, maxCheckOutput)), "?")
	}
	return finding
}
