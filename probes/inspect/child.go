package inspect

import (
	"bytes"
	"context"
	"encoding/json"
	"os"

	"stepwatch/internal/proc"
)

// answerMark keeps the answers apart from whatever a driver prints.
const answerMark = "\x1estepwatch "

// ask runs a child with a question on its standard input, and returns the answers that it got to give.
func ask[T any](ctx context.Context, helper proc.Helper, question any) (answers []T, err error) {
	input, _ := json.Marshal(question)
	helper.Stdin = bytes.NewReader(input)
	output, err := helper.Run(ctx)
	for line := range bytes.Lines(output) {
		if value, ok := answerIn[T](line); ok {
			answers = append(answers, value)
		}
	}
	return answers, err
}

func question[T any]() (value T, err error) {
	err = json.NewDecoder(os.Stdin).Decode(&value)
	return value, err
}

// answer is safe for concurrent use, since a file takes one write at a time.
func answer(value any) error {
	data, err := json.Marshal(value)
	if err == nil {
		_, err = os.Stdout.WriteString(answerMark + string(data) + "\n")
	}
	return err
}

func answerIn[T any](line []byte) (value T, ok bool) {
	_, data, marked := bytes.Cut(line, []byte(answerMark))
	ok = marked && json.Unmarshal(data, &value) == nil
	return value, ok
}
