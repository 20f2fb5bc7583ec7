package stackdump

import (
	"encoding/json"
	"errors"
	"io"
	"slices"

	"stepwatch/launcher"
	"stepwatch/probes/stacks"
)

// pySpyJSONThread is one element of the list that "py-spy dump --json" prints.
type pySpyJSONThread struct {
	PID      int    `json:"pid"`
	ThreadID int    `json:"os_thread_id"`
	Name     string `json:"thread_name"`
	Frames   []struct {
		Name     string `json:"name"`
		Filename string `json:"filename"`
		Line     int    `json:"line"`
	} `json:"frames"`
	Process struct {
		CommandLine string `json:"command_line"`
		Parent      struct {
			PID int `json:"pid"`
		} `json:"parent"`
	} `json:"process_info"`
}

// ReadPySpyJSON reads the output of "py-spy dump --json". There may be several lists, one after the other.
func ReadPySpyJSON(text io.Reader) ([]Dump, error) {
	var found dumpList
	p := parser{found: &found, ranks: []int{launcher.NoRank}}
	for decoder := json.NewDecoder(text); ; {
		var threads []pySpyJSONThread
		if err := decoder.Decode(&threads); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		slices.SortStableFunc(threads, func(a, b pySpyJSONThread) int { return a.PID - b.PID })
		for _, thread := range threads {
			p.readJSONThread(thread)
		}
		p.endDump()
	}
	var dumps []Dump
	for _, dump := range found.dumps {
		dumps = append(dumps, *dump)
	}
	return dumps, nil
}

func (p *parser) readJSONThread(thread pySpyJSONThread) {
	if p.current.PID != thread.PID {
		p.startProcess(pySpy, thread.PID, thread.Process.CommandLine)
		p.current.Parent = thread.Process.Parent.PID
	}
	isMain := thread.Name == "MainThread" || thread.ThreadID == thread.PID
	p.startThread(pySpy, stacks.Thread{ID: thread.ThreadID, Name: thread.Name}, isMain)
	for _, frame := range thread.Frames {
		p.current.addFrame(pySpyFrame(stacks.Frame{Function: frame.Name, File: frame.Filename, Line: frame.Line}))
	}
}
