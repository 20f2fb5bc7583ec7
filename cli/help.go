package cli

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

// overview is the template of "stepwatch --help".
const overview = `stepwatch notices when a training job hangs, explains why, and restarts it.

Usage:
  stepwatch [flags] COMMAND...

Examples:
  stepwatch torchrun --nproc-per-node 8 train.py
  stepwatch --timeout 10min mpirun -np 4 ./solver
  stepwatch --observe srun python train.py    # only report, for a cautious first night
  stepwatch runs --trouble                    # the morning after: which jobs had trouble?

Commands:{{range .VisibleCommands}}
  {{.Name}}{{"\t"}}{{.Usage}}{{end}}

"stepwatch run --help" lists the flags for a job, and every other command has a --help too.
"stepwatch --version" prints the version, and "stepwatch --man" prints a man page.
`

// flagDoc is what the help, the man page and the completions say of a flag.
type flagDoc struct {
	category string
	name     string
	// placeholder stands for the flag's value, as TIME does. It is empty for a flag without a value.
	placeholder string
	usage       string
	defaultText string
}

func flagDocs(command *cli.Command) []flagDoc {
	var docs []flagDoc
	for _, flag := range command.VisibleFlags() {
		described, hasUsage := flag.(cli.DocGenerationFlag)
		if !hasUsage || flag.Names()[0] == "help" {
			continue
		}
		doc := flagDoc{
			category: flag.(cli.CategorizableFlag).GetCategory(),
			name:     flag.Names()[0],
			usage:    strings.ReplaceAll(described.GetUsage(), "`", ""),
		}
		// The library's convention is that backquotes in the usage mark the placeholder.
		if parts := strings.Split(described.GetUsage(), "`"); len(parts) > 2 {
			doc.placeholder = parts[1]
		}
		if withValue, ok := flag.(*cli.StringFlag); ok {
			doc.defaultText = withValue.DefaultText
		}
		docs = append(docs, doc)
	}
	return docs
}

func (d flagDoc) synopsis() string { return strings.TrimSpace("--" + d.name + " " + d.placeholder) }

func (d flagDoc) description() string {
	if d.defaultText == "" {
		return d.usage
	}
	return fmt.Sprintf("%s [%s]", d.usage, d.defaultText)
}

// commandHelp is the text of "stepwatch COMMAND --help". It gives each flag one line.
func commandHelp(command *cli.Command) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s\n\n%s%s.\n", command.UsageText, strings.ToUpper(command.Usage[:1]), command.Usage[1:])
	if command.Description != "" {
		fmt.Fprintln(&text, command.Description)
	}
	docs := flagDocs(command)
	for i, doc := range docs {
		if i == 0 || doc.category != docs[i-1].category {
			fmt.Fprintln(&text)
			if doc.category != "" {
				fmt.Fprintln(&text, doc.category)
			}
		}
		fmt.Fprintf(&text, "  %-27s %s\n", doc.synopsis(), doc.description())
	}
	return text.String()
}

const manPageStart = `.TH STEPWATCH 1 "" "stepwatch ` + release + `"
.SH NAME
stepwatch \- notice when a training job hangs, explain why, and restart it
.SH SYNOPSIS
.B stepwatch
[flags] COMMAND...
.SH COMMANDS
`

const manPageEnd = `.SH EXIT STATUS
stepwatch exits with the job's own exit code, except in these cases:
75 if the node is bad or the job is being requeued, 124 if the job has stalled and was not restarted,
125 for a usage error, 126 if the command cannot be executed, and 127 if the command was not found.
.SH FILES
Settings are read from $XDG_CONFIG_HOME/stepwatch/config.toml, by default ~/.config/stepwatch/config.toml.
Runs and the list of bad nodes are kept in $XDG_STATE_HOME/stepwatch, by default ~/.local/state/stepwatch.
`

func manPage(commands []*cli.Command) string {
	roff := strings.NewReplacer(`\`, `\e`, "-", `\-`, "\n", "\n.br\n").Replace
	var text strings.Builder
	for _, command := range commands {
		description := strings.TrimSpace(command.Usage + "\n" + command.Description)
		fmt.Fprintf(&text, ".SS %s\n%s\n.PP\n%s\n", command.Name, roff(command.UsageText), roff(description))
		for _, doc := range flagDocs(command) {
			fmt.Fprintf(&text, ".TP\n.B %s\n%s\n", roff(doc.synopsis()), roff(doc.description()))
		}
	}
	return manPageStart + text.String() + manPageEnd
}
