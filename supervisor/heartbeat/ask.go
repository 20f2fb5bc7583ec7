package heartbeat

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// answerPeriod is the interval between checks for answers.
const answerPeriod = 2 * time.Millisecond

// Ask puts a question to all clients that take questions and are wanted, and returns by pid the
// answers that came before ctx ended.
func (s *Server) Ask(ctx context.Context, topic string, wanted func(Client) bool) map[int][]byte {
	s.asking.Lock()
	defer s.asking.Unlock()
	asked := s.sendQuestion(topic, wanted)
	for len(asked) > 0 {
		time.Sleep(answerPeriod)
		if s.allHaveAnswered(asked) || ctx.Err() != nil {
			break
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	answers := map[int][]byte{}
	for _, p := range asked {
		if p.answer != nil {
			answers[p.PID] = p.answer
		}
		p.awaited = false
		p.answer = nil
	}
	return answers
}

func (s *Server) sendQuestion(topic string, wanted func(Client) bool) (asked []*peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.peers {
		if !p.answersOnSocket && !p.answersOnPage || p.Ending != "" || !wanted(p.Client) {
			continue
		}
		p.question++
		p.awaited = true
		asked = append(asked, p)
		if p.answersOnPage {
			p.askOnPage(topic)
		} else {
			p.send(fmt.Sprintf("ask %d %s\n", p.question, topic))
		}
	}
	return asked
}

func (s *Server) allHaveAnswered(asked []*peer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := true
	for _, p := range asked {
		if p.awaited && p.answersOnPage {
			p.collectFromPage()
		}
		all = all && !p.awaited
	}
	return all
}

// send writes a short line if there is room for it. It never waits.
func (p *peer) send(line string) {
	if raw, err := p.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), []byte(line), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil) })
	}
}

// collect gathers the answer to the open question from a "part" or a "done" line.
func (p *peer) collect(verb, arguments string) {
	number, text, _ := strings.Cut(arguments, " ")
	if !p.awaited || number != strconv.Itoa(p.question) {
		return
	}
	if verb == "part" {
		p.answer = append(p.answer, text...)
	}
	p.awaited = verb == "part" && len(p.answer) <= maxAnswerSize
}
