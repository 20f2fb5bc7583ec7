package inspect

import (
	"bytes"
	"context"
	"encoding/json"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"stepwatch/internal/proc"
)

// A child gets one request as JSON on its standard input, and writes each reply as a line of JSON on its standard
// output. Only the child that reads stacks differs: it streams binary data, and uses gob.

// replyPrefix tells a reply from whatever a driver prints.
const replyPrefix = "\x1estepwatch "

// callChild runs a child with a request. It returns the replies that the child has written, even if the child has
// crashed or run out of time afterwards.
func callChild[T any](ctx context.Context, child proc.Helper, request any) (replies []T, err error) {
	input, _ := json.Marshal(request)
	child.Stdin = bytes.NewReader(input)
	output, err := child.Run(ctx)
	for line := range bytes.Lines(output) {
		if reply, ok := parseReply[T](line); ok {
			replies = append(replies, reply)
		}
	}
	return replies, err
}

func parseReply[T any](line []byte) (reply T, ok bool) {
	_, data, hasPrefix := bytes.Cut(line, []byte(replyPrefix))
	ok = hasPrefix && json.Unmarshal(data, &reply) == nil
	return reply, ok
}

// readRequest runs in the child.
func readRequest[T any]() (request T, err error) {
	err = json.NewDecoder(os.Stdin).Decode(&request)
	return request, err
}

// writeReply runs in the child. It is safe for concurrent use, since a file takes one write at a time.
func writeReply(reply any) error {
	data, err := json.Marshal(reply)
	if err != nil {
		return err
	}
	_, err = os.Stdout.WriteString(replyPrefix + string(data) + "\n")
	return err
}

// passFile adds a file to those that a child inherits, and returns the descriptor that the child will have for it.
func passFile(child *proc.Helper, file *os.File) (fd int) {
	const firstInheritedFD = 3
	child.Files = append(child.Files, file)
	return firstInheritedFD + len(child.Files) - 1
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// maxMemoryFiles is the number of processes whose memory may be open at once. The limit leaves most of our
// descriptors for other uses.
func maxMemoryFiles() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur/4, math.MaxInt32))
}
