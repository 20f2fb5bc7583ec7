package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"stepwatch/diagnose"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/replay"
)

// This file is the part of "stepwatch analyze" that reads a run's evidence.

// namedReplay is one entry of the JSON output. It has either a result or an error.
type namedReplay struct {
	Name string `json:"name"`
	// Result is embedded because its keys stand beside the name.
	*replay.Result
	Error string `json:"error,omitempty"`
}

// replayEvidence replays every evidence file that it finds. A file that cannot be read does not hide the others.
func replayEvidence(c *cli.Context, rules *diagnose.Rules, path string) error {
	files, err := record.FindEvidence(path)
	if errors.Is(err, record.ErrNoRunOfJob) {
		return fmt.Errorf("%w; for a job that ran without stepwatch, name its log, such as slurm-%s.out", err, path)
	}
	if err != nil {
		return err
	}
	var replays []namedReplay
	var texts []string
	var failures []error
	for _, file := range files {
		result, err := replay.FromFile(rules, file.Path)
		if err != nil {
			failures = append(failures, err)
			replays = append(replays, namedReplay{Name: file.Name, Error: err.Error()})
			continue
		}
		replays = append(replays, namedReplay{Name: file.Name, Result: &result})
		texts = append(texts, result.Text(file.Name))
	}
	err = show(c, map[string]any{"replays": replays}, func() string { return strings.Join(texts, "\n") })
	if err != nil || len(failures) == 0 {
		return err
	}
	for _, failure := range failures {
		printError(failure.Error())
	}
	return exitCode(exitOwnError)
}

func writeFixture(c *cli.Context, rules *diagnose.Rules, path string) error {
	folder := c.String("fixture")
	switch {
	case c.Bool("json"):
		return usageError(c.Command, errors.New("choose one of --json and --fixture"))
	case folder == "":
		return usageError(c.Command, errors.New("--fixture needs a value"))
	}
	files, err := record.FindEvidence(path)
	if err != nil {
		return err
	}
	leftOut, err := replay.WriteFixture(rules, folder, files)
	for _, reason := range leftOut {
		printError(reason.Error())
	}
	if err != nil {
		return err
	}
	const advice = "wrote the fixture %s\n" +
		"If the run was wrong, correct the unindented lines of its want.txt.\n" +
		"The job's nodes and folders have new names. Files, functions and the rest of its errors are as they were.\n"
	_, err = fmt.Printf(advice, report.Quote(folder))
	if err == nil && len(leftOut) > 0 {
		return exitCode(exitOwnError)
	}
	return err
}
