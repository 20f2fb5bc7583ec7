package inspect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
	"stepwatch/probes"
	"stepwatch/probes/host"
)

const hostRole = "sw-host"

// Links is the state of what connects the GPUs to each other and to other nodes.
type Links struct {
	Routing []probes.Finding
	Ports   host.Ports
}

// hostQuestion asks the child for the Settings of some processes, or else for the Links of some GPUs.
type hostQuestion struct {
	Buses    []string
	Settings []settingsRequest
}

// ReadLinks reads the links of the GPUs at these bus addresses.
func ReadLinks(ctx context.Context, buses []string) (Links, error) {
	if len(buses) < 2 && !host.Tree("").HasPorts() {
		return Links{}, nil
	}
	answers, err := ask[Links](ctx, proc.Helper{Name: hostRole}, hostQuestion{Buses: buses})
	if len(answers) == 0 {
		return Links{}, fmt.Errorf("cannot read the node's links: %w", err)
	}
	return answers[0], nil
}

func readHost() error {
	asked, err := question[hostQuestion]()
	if err != nil {
		return err
	}
	if len(asked.Settings) > 0 {
		return answer(readSettings(asked.Settings))
	}
	var node host.Tree
	return answer(Links{Routing: node.Routing(asked.Buses), Ports: node.Ports()})
}

// Check runs a user's --check command. Its last line of output goes into the message.
func Check(ctx context.Context, command string) probes.Finding {
	// The variable is cleared, or a check that calls "stepwatch probe" would run itself without end.
	output, err := proc.Helper{Shell: "exec 2>&1\n" + command, Env: []string{"STEPWATCH_CHECK="}}.Run(ctx)
	finding := probes.Finding{Check: host.UserCheck, Verdict: probes.Unknown, Reason: "check-unclear"}
	outcome := fmt.Sprint("ended with ", err)
	switch {
	case err == nil:
		finding.Verdict, finding.Reason, outcome = probes.Healthy, "ok", "passed"
	case proc.FailedWith(err) == 1:
		finding.Verdict, finding.Reason, outcome = probes.Unhealthy, "check-failed", "failed"
	case errors.Is(err, context.DeadlineExceeded):
		finding.Reason, outcome = "timeout", "did not finish within --probe-timeout"
	}
	finding.Message = fmt.Sprintf("--check %q %s", secret.Process().RedactCommand([]string{command})[0], outcome)
	if lines := slices.Collect(strings.Lines(strings.TrimSpace(string(output)))); len(lines) > 0 {
		last := lines[len(lines)-1]
		finding.Message += ": " + strings.ToValidUTF8(secret.Redact(secret.Cut(last, 300)), "?")
	}
	return finding
}
