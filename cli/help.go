package cli

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

const overview = `stepwatch notices when a training job hangs, explains why, and restarts it.

Usage:
  stepwatch [flags] COMMAND...

Examples:
  stepwatch torchrun --nproc-per-node 8 train.py
  stepwatch --timeout 60 mpirun -np 4 ./solver
  stepwatch --observe srun python train.py

Commands:{{range .VisibleCommands}}
  {{.Name}}{{"\t"}}{{.Usage}}{{end}}

"stepwatch run --help" lists the flags, and likewise for each command. --version and --man print those.
`

// flagDoc is what the help, the manual and the completions say of a flag.
type flagDoc struct{ category, name, value, usage, fallback string }

func docsOf(command *cli.Command) (docs []flagDoc) {
	for _, flag := range command.VisibleFlags() {
		described, ok := flag.(cli.DocGenerationFlag)
		if !ok || flag.Names()[0] == "help" {
			continue
		}
		doc := flagDoc{category: flag.(cli.CategorizableFlag).GetCategory(), name: flag.Names()[0], usage: strings.ReplaceAll(described.GetUsage(), "`", "")}
		if parts := strings.Split(described.GetUsage(), "`"); len(parts) > 2 {
			doc.value = parts[1]
		}
		if option, ok := flag.(*cli.StringFlag); ok {
			doc.fallback = option.DefaultText
		}
		docs = append(docs, doc)
	}
	return docs
}

func (d flagDoc) meaning() string {
	if d.fallback == "" {
		return d.usage
	}
	return fmt.Sprintf("%s [%s]", d.usage, d.fallback)
}

// helpOf gives each flag one line.
func helpOf(command *cli.Command) string {
	text := fmt.Sprintf("%s\n\n%s.\n", command.UsageText, strings.ToUpper(command.Usage[:1])+command.Usage[1:])
	if command.Description != "" {
		text += command.Description + "\n"
	}
	category := "none yet"
	for _, doc := range docsOf(command) {
		if doc.category != category {
			category, text = doc.category, text+strings.TrimSuffix("\n"+doc.category+"\n", "\n\n")
			if category == "" {
				text += "\n"
			}
		}
		text += fmt.Sprintf("  %-27s %s\n", "--"+doc.name+" "+doc.value, doc.meaning())
	}
	return text
}

// manual is the man page.
func manual(commands []*cli.Command) string {
	roff := strings.NewReplacer(`\`, `\e`, "-", `\-`, "\n", "\n.br\n").Replace
	text := `.TH STEPWATCH 1 "" "stepwatch ` + release + `"
.SH NAME
stepwatch \- notice when a training job hangs, explain why, and restart it
.SH SYNOPSIS
.B stepwatch
[flags] COMMAND...
.SH COMMANDS
`
	for _, command := range commands {
		text += fmt.Sprintf(".SS %s\n%s\n.PP\n%s\n", command.Name, roff(command.UsageText), roff(strings.TrimSpace(command.Usage+"\n"+command.Description)))
		for _, doc := range docsOf(command) {
			text += fmt.Sprintf(".TP\n.B %s\n%s\n", roff(strings.TrimSpace("--"+doc.name+" "+doc.value)), roff(doc.meaning()))
		}
	}
	return text + `.SH EXIT STATUS
The job's own; 75 if the node is bad; 124 if the job stalled and was not restarted; 125 for a usage error;
126 and 127 as in the shell.
.SH FILES
Runs and the list of bad nodes are kept in $XDG_STATE_HOME/stepwatch, by default ~/.local/state/stepwatch.
`
}
