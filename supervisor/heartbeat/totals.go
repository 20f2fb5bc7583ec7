package heartbeat

// Totals sums up the counters of the live processes that have made steps. A total can fall when such a process ends.
type Totals struct {
	// Trainers has the pids of those processes.
	Trainers []int
	// OptimizerSteps and Batches are the highest counts of any one process.
	OptimizerSteps, Batches int64
	// Interruptions counts the starts and the ends of all saves, compilations and phases.
	Interruptions int64
}

// Totals returns the totals as of the last Poll.
func (s *Server) Totals() Totals {
	s.mu.Lock()
	defer s.mu.Unlock()
	var totals Totals
	for _, c := range s.clients {
		if !c.info.Stepped || c.oneShot {
			continue
		}
		totals.Trainers = append(totals.Trainers, c.info.PID)
		totals.OptimizerSteps = max(totals.OptimizerSteps, c.counters[Optimizer])
		totals.Batches = max(totals.Batches, c.counters[Batches])
		totals.Interruptions += c.counters[Saves] + c.counters[Compiles] + c.counters[Phases]
	}
	return totals
}
