package report

// This file renders the output of "stepwatch runs".

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/width"

	"stepwatch/record"
)

// Terminal describes the terminal that a text is for. Its zero value stands for a file or a pipe.
type Terminal struct {
	Rows, Columns int
	Colour        bool
}

// Exists reports whether the text is for a terminal at all.
func (t Terminal) Exists() bool { return t.Columns > 0 }

// These are the columns of the table of runs.
const (
	jobColumn = iota
	nameColumn
	startedColumn
	lengthColumn
	stateColumn
	attemptsColumn
	lostColumn
	troubleColumn
	columnCount
)

// runRow holds the cells of one run, which are fit to print.
type runRow [columnCount]string

var runsHeader = runRow{"JOB", "NAME", "STARTED", "LENGTH", "STATE", "ATTEMPTS", "LOST", "TROUBLE"}

const (
	columnGap = 2
	// maxJobColumns leaves room for the id of a task of an array. On a terminal, a longer path gets a line of its own.
	maxJobColumns = 14
	// On a terminal, names have at most maxNameColumns. They are shortened as far as usefulNameColumns to keep each
	// run on one line, and as far as minNameColumns to keep the other columns from wrapping.
	maxNameColumns    = 40
	usefulNameColumns = 20
	minNameColumns    = 8
	// maxListedCulprits limits the lines about nodes below the table.
	maxListedCulprits = 3
)

// Runs renders a table of runs. In a file or a pipe, each run has one line and nothing follows the table. On a
// terminal, the table is fitted to the width and holds only the first maxRuns, and some lines below sum up all runs.
func Runs(runs []*record.Run, terminal Terminal, maxRuns int) string {
	shown := runs
	if terminal.Exists() {
		shown = firstN(runs, maxRuns)
	}
	rows := []runRow{runsHeader}
	for _, run := range shown {
		rows = append(rows, newRunRow(run))
	}
	layout := newRunsLayout(rows)
	if terminal.Exists() {
		layout.fit(rows, terminal.Columns)
	}

	var w textWriter
	if layout.troubleBelow {
		rows[0][troubleColumn] = ""
	}
	for i, row := range rows {
		text := layout.format(row)
		isHeader := i == 0
		switch {
		case terminal.Colour && isHeader:
			text = ansiBold + text + ansiReset
		case terminal.Colour && len(Trouble(shown[i-1])) > 0:
			text = ansiRed + text + ansiReset
		}
		w.verbatim(text + "\n")
	}
	if terminal.Exists() {
		writeRunsFooter(&w, runs, len(runs)-len(shown))
	}
	return w.String()
}

func newRunRow(run *record.Run) runRow {
	account := NewAccount(run)
	lost := "-"
	if account.LostSeconds > 0 {
		lost = formatBriefly(account.LostSeconds)
	}
	return runRow{
		jobColumn:      OneLine(jobOrPath(run)),
		nameColumn:     nameOrCommand(run),
		startedColumn:  formatDateMinute(run.Started),
		lengthColumn:   formatBriefly(account.TotalSeconds),
		stateColumn:    OneLine(formatState(run)),
		attemptsColumn: fmt.Sprint(len(run.Attempts)),
		lostColumn:     lost,
		troubleColumn:  OneLine(describeTrouble(run)),
	}
}

func writeRunsFooter(w *textWriter, runs []*record.Run, hidden int) {
	w.line("")
	w.line(`%s. Run "stepwatch report JOB" for the details of one.`, countRuns(runs))
	if hidden > 0 {
		w.line("The table leaves out %s; use --all, --since or --trouble.", countOf(hidden, "earlier run"))
	}
	for _, culprit := range firstN(RepeatCulprits(runs), maxListedCulprits) {
		const format = "Node %s had the rank at fault in %d of the %d listed runs that used it."
		w.line(format, culprit.Node, culprit.BlamingRuns, culprit.Runs)
	}
}

// countRuns returns a text such as "20 runs, 5 with trouble".
func countRuns(runs []*record.Run) string {
	withTrouble := 0
	for _, run := range runs {
		if len(Trouble(run)) > 0 {
			withTrouble++
		}
	}
	return fmt.Sprintf("%s, %d with trouble", countOf(len(runs), "run"), withTrouble)
}

// OtherRuns renders the end of the report on a job: the job's runs besides the one that the report has shown.
func OtherRuns(runsOfJob []*record.Run, shown *record.Run) string {
	others := slices.DeleteFunc(slices.Clone(runsOfJob), func(run *record.Run) bool { return run.Log == shown.Log })
	if len(others) == 0 {
		return ""
	}
	var w textWriter
	w.line("")
	w.line("other runs of this job:")
	for _, run := range others {
		w.line("  %s, %s: %s", formatDateMinute(run.Started), formatState(run), reportCommand(run))
	}
	return w.String()
}

// runsLayout says where the cells of the table of runs go.
type runsLayout struct {
	widths [columnCount]int
	// troubleBelow means that a run's trouble has a line of its own.
	troubleBelow bool
}

// newRunsLayout makes each column as wide as its widest cell.
func newRunsLayout(rows []runRow) runsLayout {
	var layout runsLayout
	for _, row := range rows {
		for column, cell := range row {
			layout.widths[column] = max(layout.widths[column], displayWidth(cell))
		}
	}
	return layout
}

// fit narrows the table to a terminal. It shortens only the names, and moves other cells to lines of their own.
func (l *runsLayout) fit(rows []runRow, columns int) {
	l.widths[jobColumn] = 0
	for _, row := range rows {
		if cellWidth := displayWidth(row[jobColumn]); cellWidth <= maxJobColumns {
			l.widths[jobColumn] = max(l.widths[jobColumn], cellWidth)
		}
	}
	longestName := l.widths[nameColumn]
	roomForName := columns - (l.widthUpTo(troubleColumn) - longestName)
	l.troubleBelow = roomForName < min(longestName, usefulNameColumns)
	if l.troubleBelow {
		roomForName = max(columns-(l.widthUpTo(lostColumn)-longestName), minNameColumns)
	}
	l.widths[nameColumn] = min(longestName, roomForName, maxNameColumns)
}

// widthUpTo returns the width of the table up to the end of a column.
func (l *runsLayout) widthUpTo(last int) int {
	total := last * columnGap
	for _, columnWidth := range l.widths[:last+1] {
		total += columnWidth
	}
	return total
}

// format returns the lines of one row, without the last newline.
func (l *runsLayout) format(row runRow) string {
	var above, below string
	if displayWidth(row[jobColumn]) > l.widths[jobColumn] {
		above = row[jobColumn] + "\n"
		row[jobColumn] = ""
	}
	if l.troubleBelow && row[troubleColumn] != "" {
		below = "\n" + strings.Repeat(" ", l.widths[jobColumn]+columnGap) + row[troubleColumn]
		row[troubleColumn] = ""
	}
	row[nameColumn] = shorten(row[nameColumn], l.widths[nameColumn])
	var line strings.Builder
	for column, cell := range row {
		line.WriteString(cell + strings.Repeat(" ", l.widths[column]-displayWidth(cell)+columnGap))
	}
	return above + strings.TrimRight(line.String(), " ") + below
}

// displayWidth counts the columns that a printable text takes up on a terminal.
func displayWidth(text string) int {
	columns := 0
	for _, r := range text {
		switch kind := width.LookupRune(r).Kind(); {
		case unicode.Is(unicode.Mn, r):
		case kind == width.EastAsianWide, kind == width.EastAsianFullwidth:
			columns += 2
		default:
			columns++
		}
	}
	return columns
}

// shorten cuts the middle out of a text that is wider than some columns. The jobs of a sweep differ at their ends.
func shorten(text string, columns int) string {
	const ellipsis = "…"
	if displayWidth(text) <= columns {
		return text
	}
	runes := []rune(text)
	for kept := min(columns, len(runes)) - 1; ; kept-- {
		short := string(runes[:(kept+1)/2]) + ellipsis + string(runes[len(runes)-kept/2:])
		if kept == 0 || displayWidth(short) <= columns {
			return short
		}
	}
}
