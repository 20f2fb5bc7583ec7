package heartbeat

import (
	"encoding/json"
	"maps"
	"strconv"
	"strings"
)

// History is what all clients together have reported about where the attempt has started, and about the checkpoints
// that it has loaded and saved. The restart policy needs these facts to tell whether a restart would gain anything.
type History struct {
	// Origins holds the number of steps that were done before this attempt's first step. The keys are Beats and
	// Optimizer, and a key is missing if no client has reported an origin for that counter.
	Origins map[Counter]int64
	// originsAreOfOldRanks means that the launcher has replaced its ranks, and no new rank has reported an origin yet.
	originsAreOfOldRanks bool

	// Loaded means that a client has loaded some state.
	Loaded bool
	// NewestLoad is the modification time of the newest file that was loaded, in Unix nanoseconds, or 0.
	NewestLoad int64
	// LoadedUndated means that a client has loaded from a source that has no modification time, such as a stream.
	LoadedUndated bool
	// OriginUnknown means that a client would not have seen a checkpoint being loaded.
	OriginUnknown bool

	// Saves counts the "saved" lines. It is above 0 if any checkpoint was written.
	Saves int
	// SavedLate means that a checkpoint was written after the job had made some steps.
	SavedLate bool
	// NewCheckpoint is the path of the last checkpoint that was written after some steps and under a new name.
	NewCheckpoint string
	// FinishedSaves counts the "saved-after" lines. Unlike Saves, it rises with every checkpoint.
	FinishedSaves int
	// SavedFile means that a checkpoint went to a local file, and not only to memory or to a remote store.
	SavedFile bool

	// RETURNN holds RETURNN's model path and epoch count, as JSON. It is empty if the job does not use RETURNN.
	RETURNN string
	// StepsUncounted means that a client may be making steps which it cannot count.
	StepsUncounted bool
	// SubmittedJobs means that a client has submitted jobs to Slurm through submitit.
	SubmittedJobs bool
	// Generation is the number of times that the launcher has replaced its ranks.
	Generation int
}

// History returns a copy of what the clients have reported so far.
func (s *Server) History() History {
	s.mu.Lock()
	defer s.mu.Unlock()
	history := s.history
	history.Origins = maps.Clone(history.Origins)
	return history
}

// applyLine applies a line about the attempt as a whole, and reports whether the line was valid.
func (h *History) applyLine(verb, arguments string) bool {
	first, rest, _ := strings.Cut(arguments, " ")
	switch verb {
	case "origin":
		return h.applyOrigin(first, rest)
	case "loaded":
		h.applyLoad(first, rest)
	case "saved":
		h.applySave(first, rest)
	case "returnn":
		h.RETURNN = arguments
	case "uncounted":
		h.StepsUncounted = true
	case "submitted":
		h.SubmittedJobs = true
	default:
		return false
	}
	return true
}

func (h *History) applyOrigin(number, counterName string) bool {
	if number == "unknown" {
		h.OriginUnknown = true
		return true
	}
	origin, err := strconv.ParseInt(number, 10, 64)
	if err != nil {
		return false
	}
	switch counterName {
	case "":
		h.noteOrigin(Beats, origin)
	case "optimizer":
		h.noteOrigin(Optimizer, origin)
	default:
		return false
	}
	return true
}

// noteOrigin keeps the highest origin of all ranks. A rank that counts from 0 may just not have been told from which
// step the job has resumed.
func (h *History) noteOrigin(counter Counter, origin int64) {
	if h.originsAreOfOldRanks {
		h.originsAreOfOldRanks = false
		clear(h.Origins)
	}
	earlier, known := h.Origins[counter]
	if !known || origin > earlier {
		h.Origins[counter] = origin
	}
}

func (h *History) applyLoad(kind, modificationTime string) {
	h.Loaded = true
	switch kind {
	case "undated":
		h.LoadedUndated = true
	case "file":
		if nanoseconds, err := strconv.ParseInt(modificationTime, 10, 64); err == nil {
			h.NewestLoad = max(h.NewestLoad, nanoseconds)
		}
	}
}

func (h *History) applySave(kind, quotedPath string) {
	h.Saves++
	switch kind {
	case "file":
		h.SavedFile = true
	case "late":
		h.SavedLate = true
		// A line without a path leaves the earlier path in place.
		_ = json.Unmarshal([]byte(quotedPath), &h.NewCheckpoint)
	}
}
