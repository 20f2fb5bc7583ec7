package heartbeat

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// These are the topics that the Python client can be asked about.
const (
	// TopicStacks asks for the Python stack of each thread.
	TopicStacks = "stacks"
	// TopicPace asks for the number of collectives that the rank has issued in each process group.
	TopicPace = "pace"
	// TopicState asks for what TopicPace does, and for the unfinished operations in PyTorch's flight recorders.
	TopicState = "state"
)

// answerPollInterval is the time between checks for answers.
const answerPollInterval = 2 * time.Millisecond

// Ask puts a question to each client that takes questions and that shouldAsk selects. It waits until all have answered
// or ctx has ended, and returns by pid what has arrived. DecodeAnswer decodes each answer. shouldAsk runs under the
// Server's lock, so it must not call the Server.
func (s *Server) Ask(ctx context.Context, topic string, shouldAsk func(Client) bool) map[int][]byte {
	s.askMu.Lock()
	defer s.askMu.Unlock()
	asked := s.sendQuestion(topic, shouldAsk)
	for len(asked) > 0 {
		time.Sleep(answerPollInterval)
		if s.pollAnswers(asked) || ctx.Err() != nil {
			break
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	answers := map[int][]byte{}
	for _, c := range asked {
		if c.answer != nil {
			answers[c.info.PID] = c.answer
		}
		c.forgetQuestion()
	}
	return answers
}

func (s *Server) sendQuestion(topic string, shouldAsk func(Client) bool) (asked []*clientState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.clients {
		isExiting := c.info.ExitReport != "" && c.info.Hold.Number == 0
		takesQuestions := (c.answersOnSocket || c.answersOnPage) && !isExiting
		if !takesQuestions || !shouldAsk(c.info) {
			continue
		}
		c.questionNumber++
		c.awaitingAnswer = true
		asked = append(asked, c)
		if c.answersOnPage {
			c.askOnPage(topic)
		} else {
			c.askOnSocket(topic)
		}
	}
	return asked
}

// pollAnswers reads the answers that have appeared on pages, and reports whether no answer is awaited any longer.
func (s *Server) pollAnswers(asked []*clientState) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	allAnswered := true
	for _, c := range asked {
		if c.awaitingAnswer && c.answersOnPage {
			c.readAnswerFromPage()
		}
		if c.awaitingAnswer {
			allAnswered = false
		}
	}
	return allAnswered
}

// askOnSocket sends a question as a line. It never waits, so the question is lost if the socket's buffer is full.
func (c *clientState) askOnSocket(topic string) {
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return
	}
	line := fmt.Appendf(nil, "ask %d %s\n", c.questionNumber, topic)
	_ = raw.Control(func(fd uintptr) {
		_ = unix.Sendto(int(fd), line, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil)
	})
}

// applyAnswerLine applies a "part" or a "done" line, unless the line belongs to an earlier question. An answer is cut
// off once it is longer than maxAnswerSize, and DecodeAnswer reports that length as an error.
func (c *clientState) applyAnswerLine(verb, arguments string) {
	number, text, _ := strings.Cut(arguments, " ")
	if !c.awaitingAnswer || number != strconv.Itoa(c.questionNumber) {
		return
	}
	if verb == "part" {
		c.answer = append(c.answer, text...)
	}
	if verb == "done" || len(c.answer) > maxAnswerSize {
		c.awaitingAnswer = false
	}
}

// forgetQuestion frees the answer to the last question, and ignores whatever else arrives for that question.
func (c *clientState) forgetQuestion() {
	c.awaitingAnswer = false
	c.answer = nil
}
