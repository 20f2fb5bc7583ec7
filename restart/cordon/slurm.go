package cordon

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/internal/proc"
)

// slurmClient talks to Slurm through Slurm's own commands. Tests replace its two functions.
type slurmClient struct {
	// runOnce runs one of Slurm's commands, and returns the command's output.
	runOnce func(ctx context.Context, argv ...string) (string, error)
	// runScript gives several commands, one to a line, to a single scontrol that ignores TERM.
	runScript func(ctx context.Context, script string) error
}

func newSlurmClient() slurmClient {
	return slurmClient{runOnce: runCommand, runScript: runScontrolScript}
}

// runScontrolScript is the real slurmClient.runScript. An scontrol that reads commands goes on after one has failed,
// and its exit code does not tell of each, so any text on its standard error counts as a failure.
func runScontrolScript(ctx context.Context, script string) error {
	scontrol := proc.Helper{Shell: `trap '' TERM HUP; exec scontrol 2>&1 >/dev/null`, Stdin: strings.NewReader(script)}
	stderr, err := scontrol.Run(ctx)
	if message := strings.TrimSpace(string(stderr)); message != "" {
		return errors.New(message)
	}
	return err
}

// transientSlurmError matches the messages of a controller that is down, overloaded or failing over. Slurm's commands
// exit with 1 for any error, so only the message tells these errors from a refusal.
var transientSlurmError = lazy.Compile(`Unable to contact slurm controller` +
	`|Unexpected message received` + // Slurm 22.05 says this if its controller is down or frozen.
	`|Socket timed out on send/recv operation` +
	`|Zero Bytes were transmitted or received` +
	`|Communication connection failure` +
	`|Connection refused|Connection reset by peer` +
	`|in standby mode` +
	`|Resource temporarily unavailable` +
	`|Rate limit exceeded` +
	`|, try again`)

func isTransientSlurmError(err error) bool { return transientSlurmError.Matches(err.Error()) }

// run runs one of Slurm's commands, and retries transient failures. The command must be safe to repeat.
func (s slurmClient) run(ctx context.Context, argv ...string) (output string, err error) {
	err = retry(ctx, isTransientSlurmError, func() (err error) {
		output, err = s.runOnce(ctx, argv...)
		return err
	})
	return output, err
}

// parseFields reads the KEY=VALUE words in the output of "scontrol show". Free text can imitate such words. The first
// line is therefore skipped, because the job's name is in that line, and only the first value of each key counts,
// because the other free texts come last.
func parseFields(output string) map[string]string {
	_, output, _ = strings.Cut(output, "\n")
	fields := map[string]string{}
	for word := range strings.FieldsSeq(output) {
		key, value, _ := strings.Cut(word, "=")
		if _, known := fields[key]; !known {
			fields[key] = strings.TrimPrefix(value, "(null)")
		}
	}
	return fields
}

// expandHostlist returns the names in a Slurm hostlist such as "gpu[01-04]".
func (s slurmClient) expandHostlist(ctx context.Context, hostlist string) ([]string, error) {
	if hostlist == "" {
		return nil, nil
	}
	names, err := s.run(ctx, "scontrol", "show", "hostnames", hostlist)
	return strings.Fields(names), err
}

// drain drains a node, and returns a message that says so. If someone else has already given the node a reason, that
// reason is kept.
func (s slurmClient) drain(ctx context.Context, node, reason string) (message string, err error) {
	output, err := s.run(ctx, "scontrol", "show", "node", node)
	if err != nil {
		return "", err
	}
	if _, rest, hasReason := strings.Cut(output, "\n   Reason="); hasReason {
		earlierReason, _, _ := strings.Cut(rest, "\n")
		if strings.Contains(parseFields(output)["State"], "DRAIN") {
			return fmt.Sprintf("Slurm is already draining %s: %s", node, earlierReason), nil
		}
		reason = withoutSignature(earlierReason)
	}
	reason = strings.ReplaceAll(reason, `"`, "'")
	_, err = s.run(ctx, "scontrol", "update", "NodeName="+node, "State=DRAIN", "Reason="+reason)
	if err != nil {
		return "", err
	}
	return "drained " + node + " in Slurm", nil
}

// withoutSignature removes the " [user@time]" that Slurm appends when it shows a reason.
func withoutSignature(reason string) string {
	if !strings.HasSuffix(reason, "]") {
		return reason
	}
	return reason[:max(strings.LastIndex(reason, " ["), 0)]
}
