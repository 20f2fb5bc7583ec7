package record

import (
	"bytes"
	"os"
)

// Detail says how much of each incident is read. A list of many runs would spend most of its time on the parts that
// it does not show.
type Detail int

// The levels of detail.
const (
	// Brief leaves out the stacks and the job's output.
	Brief Detail = iota
	// WithoutProcesses leaves out only Incident.Processes, which has the stack of every thread.
	WithoutProcesses
	complete
)

// These lines open and close lists in an incident's file, at the indentation that writeIncidentFolder gives them. No
// text of the job's can look the same, because JSON escapes every newline.
const (
	incidentIndent = " "
	groupKeyIndent = incidentIndent + incidentIndent + incidentIndent
	// processesStart opens the last list of the file.
	processesStart = incidentIndent + `"processes": [`
	outputStart    = incidentIndent + `"output": [`
	outputEnd      = incidentIndent + `]`
	framesStart    = groupKeyIndent + `"frames": [`
	framesEnd      = groupKeyIndent + `]`
)

// readIncidentJSON returns an incident's file, in which the lists that are not wanted are empty. A file that has been
// laid out in any other way is returned whole.
func readIncidentJSON(path string, detail Detail) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	var data []byte
	// skipUntil begins the line that closes the list which is being skipped. It is empty between such lists.
	var skipUntil string
	lines := linesOf(file)
	for lines.Scan() {
		line := lines.Bytes()
		if !bytes.HasPrefix(line, []byte(skipUntil)) {
			continue
		}
		data = append(data, line...)
		switch {
		case detail < complete && string(line) == processesStart:
			return append(data, "]}"...), nil
		case detail == Brief && string(line) == outputStart:
			skipUntil = outputEnd
		case detail == Brief && string(line) == framesStart:
			skipUntil = framesEnd
		default:
			skipUntil = ""
		}
	}
	return data, lines.Err()
}
