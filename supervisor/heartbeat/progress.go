package heartbeat

import "slices"

// Progress says that some counter of a rank has changed.
type Progress struct {
	Rank int
	// Source is Beats or Optimizer if the rank has made a step. All other counters, such as those of saves
	// and compilations, are reported as Batches, since no reader tells them apart.
	Source Counter
	// Step is the number of the step. It is 0 if Source is Batches.
	Step int64
}

// isBetterThan reports whether p says more about a rank than other does. A step that the job has reported itself is
// better than an optimizer step, and either is better than other progress. Of two steps, the higher one is better.
func (p Progress) isBetterThan(other Progress) bool {
	if p.Source != other.Source {
		return p.Source < other.Source
	}
	return p.Step > other.Step
}

// Poll returns one Progress for each rank that has made progress since the last call, in no particular order. Poll
// reads the shared pages, and so also updates what Clients and History return.
func (s *Server) Poll() []Progress {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Concat(s.clients, s.orphanedPages) {
		s.pollClient(c)
	}
	var all []Progress
	for _, progress := range s.progressByRank {
		all = append(all, progress)
	}
	clear(s.progressByRank)
	return all
}

// pollClient records a change in a client's counters as progress of the client's rank. The caller must hold s.mu.
func (s *Server) pollClient(c *clientState) {
	if !c.saidHello {
		return
	}
	s.readPage(c)
	c.info.Saving = c.counters[Saves]%2 == 1
	if c.counters == c.polledCounters {
		return
	}
	progress := c.progress()
	c.info.Stepped = c.info.Stepped || progress.Source != Batches
	earlier, hasEarlier := s.progressByRank[progress.Rank]
	if !hasEarlier || progress.isBetterThan(earlier) {
		s.progressByRank[progress.Rank] = progress
	}
	c.polledCounters = c.counters
}

// progress describes the change of a client's counters since they were last polled.
func (c *clientState) progress() Progress {
	hasChanged := func(counter Counter) bool { return c.counters[counter] != c.polledCounters[counter] }
	switch {
	case hasChanged(Beats) || hasChanged(Step):
		return Progress{Rank: c.info.Rank, Source: Beats, Step: c.counters[Step]}
	case hasChanged(Optimizer):
		return Progress{Rank: c.info.Rank, Source: Optimizer, Step: c.counters[Optimizer]}
	default:
		return Progress{Rank: c.info.Rank, Source: Batches}
	}
}
