package slurm

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/base64"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// This file has the format in which replies travel through srun's output.
//
// A task prints its node's name, then its reply, and then the exit code of stepwatch. Each of those lines begins with a
// marker, so the text of prologs and wrappers does no harm. srun puts the task's number before each line, and mixes the
// lines of all tasks.
const (
	nodeMarker = "stepwatch-node"
	dataMarker = "stepwatch-data"
	exitMarker = "stepwatch-exit"
)

// These are exit codes as the shell prints them.
const (
	exitCannotExecute = "126"
	exitNotFound      = "127"
	exitKilled        = "137"
)

// bytesPerLine keeps a line of a reply below the 1,024 bytes at which Slurm would split it.
const bytesPerLine = 720

// envelope is a task's reply. It travels as gob, since the JSON of a sample leaves fields out.
type envelope[Reply any] struct {
	Reply Reply
	// Error says why there is no Reply, or is empty.
	Error string
}

// writeReply compresses a reply, which also gives the reply a checksum, and prints it in lines.
func writeReply[Reply any](w io.Writer, reply envelope[Reply]) error {
	var data bytes.Buffer
	compressor := gzip.NewWriter(&data)
	if err := errors.Join(gob.NewEncoder(compressor).Encode(reply), compressor.Close()); err != nil {
		return err
	}
	for chunk := range slices.Chunk(data.Bytes(), bytesPerLine) {
		if _, err := fmt.Fprintf(w, "\n%s %s\n", dataMarker, base64.StdEncoding.EncodeToString(chunk)); err != nil {
			return err
		}
	}
	return nil
}

// decodeReply undoes writeReply.
func decodeReply[Reply any](result taskResult) (Reply, error) {
	var reply envelope[Reply]
	if result.err != nil {
		return reply.Reply, result.err
	}
	data, err := decompress(result.data)
	if err == nil {
		err = gob.NewDecoder(bytes.NewReader(data)).Decode(&reply)
	}
	switch {
	case err != nil:
		return reply.Reply, fmt.Errorf("the answer has arrived damaged (%w); try again", err)
	case reply.Error != "":
		return reply.Reply, errors.New(reply.Error)
	}
	return reply.Reply, nil
}

func decompress(data []byte) ([]byte, error) {
	decompressor, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(decompressor)
}

// taskResult is what has come of the task on one node.
type taskResult struct {
	node string
	// finished means that the task has run to its end, so another try would give the same result.
	finished bool
	data     []byte
	// err says why there is no data.
	err error
}

// taskOutput is what one task has printed so far.
type taskOutput struct {
	data []byte
	// exitCode is that of stepwatch, or is empty while stepwatch runs.
	exitCode string
	// message is the first line that the task has printed outside its reply. It is usually an error.
	message string
}

// stepOutput is the writer to which srun prints.
type stepOutput struct {
	nodes []string
	// onAllFinished is called once the task of every node has finished.
	onAllFinished func()
	finishedCount int
	// byLabel and byNode hold the tasks that have named their node.
	byLabel, byNode map[string]*taskOutput
	unfinishedLine  []byte
}

func newStepOutput(nodes []string, onAllFinished func()) *stepOutput {
	return &stepOutput{
		nodes: nodes, onAllFinished: onAllFinished, byLabel: map[string]*taskOutput{}, byNode: map[string]*taskOutput{},
	}
}

func (o *stepOutput) Write(p []byte) (int, error) {
	o.unfinishedLine = append(o.unfinishedLine, p...)
	for {
		line, rest, isWhole := bytes.Cut(o.unfinishedLine, []byte("\n"))
		if !isWhole {
			return len(p), nil
		}
		o.readLine(string(line))
		o.unfinishedLine = rest
	}
}

func (o *stepOutput) readLine(line string) {
	label, text, _ := strings.Cut(strings.TrimSpace(line), ": ")
	marker, value, _ := strings.Cut(text, " ")
	task := o.byLabel[label]
	switch {
	case marker == nodeMarker:
		o.byLabel[label] = &taskOutput{}
		o.byNode[value] = o.byLabel[label]
	case task == nil || task.exitCode != "": // The line is a prolog's, an epilog's or a wrapper's.
	case marker == dataMarker:
		task.data, _ = base64.StdEncoding.AppendDecode(task.data, []byte(value)) // The checksum will show any damage.
	case marker == exitMarker:
		task.exitCode = value
		o.finishedCount++
		if o.finishedCount == len(o.nodes) {
			o.onAllFinished()
		}
	case task.message == "":
		task.message = text
	}
}

// results returns a result for each node. stepErr is the failure of the step as a whole, or nil.
func (o *stepOutput) results(binary string, stepErr error) []taskResult {
	results := make([]taskResult, len(o.nodes))
	for i, node := range o.nodes {
		task := cmp.Or(o.byNode[node], &taskOutput{})
		// srun kills the tasks of all nodes if its launch has failed on one.
		if task.exitCode == "" || task.exitCode == exitKilled && stepErr != nil {
			results[i] = taskResult{node: node, err: cmp.Or(stepErr, errors.New("srun has ended without an answer"))}
		} else {
			results[i] = taskResult{node: node, finished: true, data: task.data, err: task.failure(binary)}
		}
	}
	return results
}

// failure explains the exit code of a task that has finished. It returns nil if stepwatch has succeeded.
func (t *taskOutput) failure(binary string) error {
	switch t.exitCode {
	case "0":
		return nil
	case exitCannotExecute, exitNotFound:
		const format = "cannot run %s there (%s); install stepwatch in a folder that the nodes share, such as your home"
		reason := t.message[strings.LastIndex(t.message, ":")+1:] // The shell's message begins with the path.
		return fmt.Errorf(format, binary, strings.TrimSpace(reason))
	case exitKilled:
		return errors.New("stepwatch was killed there, probably because the job has no memory to spare")
	}
	return fmt.Errorf("%s has failed there with exit code %s: %s", binary, t.exitCode, t.message)
}
