package diagnose

// This file finds, in one sample of a running job, the lines that its ranks are waiting for.

import (
	"slices"

	"stepwatch/probes/stacks"
)

// ProfileSample is what holds a job up at one moment. The zero value is a sample in which no stack could be read.
type ProfileSample struct {
	// outsideTraining means that some rank is evaluating or saving.
	outsideTraining bool
	// waitsForUnseenRank means that all visible ranks wait, and that the job has other ranks too.
	waitsForUnseenRank bool
	// ranks counts the live ranks.
	ranks int
	// awaited has the node of each rank for which most other ranks wait, by rank. The node's name is empty in a job of
	// one node.
	awaited map[int]string
	// sightings has the places that hold the job up. Their weights add up to 1.
	sightings []sighting
}

// sighting is a rank, or something that the rank waits for, at a place.
type sighting struct {
	rank  int
	place place
	// detail says what happens at the place, as in "read of /data/a". It may be empty.
	detail string
	weight float64
}

// place is a line of the job, with the role in which that line holds up a rank.
type place struct {
	location string
	role     placeRole
}

type placeRole int

const (
	roleOwnWork placeRole = iota
	// roleLoaderWorker is a line of a data loader's worker, for which the rank waits.
	roleLoaderWorker
	// roleHelper is a line of another thread or child, for which the rank waits.
	roleHelper
	// roleGPU is a line at which the rank waits for its GPU.
	roleGPU
	// roleCommunication is a line at which the rank waits for other ranks, while those wait too.
	roleCommunication
)

// ProfileSample follows the waits in a look at a running job, to the lines that the job is waiting for.
func (r *Rules) ProfileSample(look Look) ProfileSample {
	if len(look.Nodes) == 0 {
		return ProfileSample{}
	}
	joined, _ := r.joinNodes(look)
	s := r.newStall(joined)
	sample := ProfileSample{ranks: len(rankNumbers(s.ranks)), awaited: map[int]string{}}
	sample.outsideTraining = slices.ContainsFunc(s.ranks, func(live *rank) bool {
		return r.isEvaluatingOrSaving(s.trainingThread(live).thread)
	})

	holdingUp := s.notWaiting
	if len(s.notWaiting) == 0 {
		if joined.RanksOutOfSight || len(joined.SilentNodes) > 0 { // The slow rank may be one that nobody sees.
			return ProfileSample{outsideTraining: sample.outsideTraining, waitsForUnseenRank: true}
		}
		holdingUp = s.waiting
	} else if len(s.waiting) >= len(s.notWaiting) {
		// A rank whose stack cannot be read may be waiting too.
		for _, live := range filter(s.notWaiting, func(live *rank) bool { return len(live.main.thread.Frames) > 0 }) {
			sample.awaited[live.number] = live.process.Host
		}
	}
	for _, live := range holdingUp {
		threads, role := s.threadsHoldingUp(live)
		for _, class := range threads {
			sample.sightings = append(sample.sightings, sighting{
				rank:   live.number,
				place:  place{location: class.location(), role: role},
				detail: class.profileDetail(),
				weight: 1 / float64(len(holdingUp)*len(threads)),
			})
		}
	}
	return sample
}

// trainingThread returns the thread that makes a rank's steps, which is the main thread unless another is known.
func (s *stall) trainingThread(r *rank) threadClass {
	for _, thread := range otherThreads(r.process) {
		if thread.ID == s.sample.Trainers[r.process.PID] {
			return s.rules.classifyThread(thread)
		}
	}
	return r.main
}

// threadsHoldingUp returns the threads at the end of a rank's chain of waits. There is at least one.
func (s *stall) threadsHoldingUp(r *rank) ([]threadClass, placeRole) {
	own := s.trainingThread(r)
	switch {
	case r.waitsForOthers():
		return []threadClass{r.shown}, roleCommunication
	case own.kind == kindCUDA:
		return []threadClass{own}, roleGPU
	case own.kind == kindDataLoader:
		var workers []threadClass
		for _, p := range filter(s.nonIdleDescendants(r), isLoaderWorker) {
			workers = append(workers, s.rules.classifyThread(p.MainThread()))
		}
		if len(workers) > 0 {
			return workers, roleLoaderWorker
		}
	case own.kind == kindOther && own.thread.ID == r.main.thread.ID && mayWaitForHelper(own.thread.Call):
		if helper, found := s.awaitedBy(r); found && helper.class.location() != "" {
			return []threadClass{helper.class}, roleHelper
		}
	}
	return []threadClass{own}, roleOwnWork
}

// isLoaderWorker tells the workers of PyTorch's data loaders from the other children that a rank may have.
func isLoaderWorker(p stacks.Process) bool {
	isWorkerLoop := func(frame stacks.Frame) bool { return frame.Function == "_worker_loop" }
	return slices.ContainsFunc(p.MainThread().Frames, isWorkerLoop)
}

// mayWaitForHelper reports whether another thread or process can end a system call. call may be nil.
func mayWaitForHelper(call *stacks.Call) bool { return call != nil && call.Name != "sleep" }

// profileDetail says what the thread does at its location. A file is named only by its file system,
// since each batch reads other files.
func (c threadClass) profileDetail() string {
	call := c.thread.Call
	switch {
	case c.kind == kindCollective:
		return c.operation
	case c.kind == kindStorage && call != nil && call.Mount != "":
		return call.Name + " on " + call.Mount + " (" + call.FS + ")"
	case c.isStopped(), c.kind == kindFileLock, c.isWaitingForGIL():
		return c.doing()
	}
	// Under a trainer, the user's line may be no more than the call of fit.
	frames := c.thread.Frames
	if i := slices.IndexFunc(frames, isPython); i >= 0 && frames[i].String() != c.location() {
		return frames[i].String()
	}
	if call != nil {
		return call.Name
	}
	return ""
}
