package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"stepwatch/examples/demo"
	"stepwatch/report"
)

func demoCommand() *cli.Command {
	return &cli.Command{
		Name:        "demo",
		Usage:       "run a small training that hangs, and watch it recover",
		UsageText:   "stepwatch demo",
		Description: "It needs python3, and nothing else.",
		Before:      atMostArguments(0),
		Action:      func(*cli.Context) error { return runDemo() },
	}
}

func runDemo() error {
	if _, err := exec.LookPath("python3"); err != nil {
		return fmt.Errorf("cannot run the demo without python3: %w", err)
	}
	dir, err := os.MkdirTemp("", "stepwatch-demo-")
	if err != nil {
		return fmt.Errorf("cannot make a folder for the demo: %w", err)
	}
	defer os.RemoveAll(dir)
	script := filepath.Join(dir, "train.py")
	if err := os.WriteFile(script, demo.Script, 0o600); err != nil {
		return fmt.Errorf("cannot write the demo: %w", err)
	}
	args := []string{"--timeout", "4", "python3", script}
	fmt.Println("$ stepwatch", report.Quote(args...))
	// The user's settings are for real jobs. They could keep the demo from restarting, or send a message about it.
	for _, name := range settingNames() {
		os.Unsetenv(variableOf(name))
	}
	return dispatch(append([]string{"--config", os.DevNull}, args...))
}
