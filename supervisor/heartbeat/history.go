package heartbeat

import (
	"encoding/json"
	"maps"
	"strconv"
	"strings"
)

// History is what the clients have said of where the attempt began, and of what it has saved.
type History struct {
	// Origins holds the steps that were done before the first, for Beats and for Optimizer.
	Origins map[Counter]int64
	// Loaded means that some state was loaded.
	Loaded bool
	// NewestLoad is the time of the newest file that was loaded, in Unix nanoseconds, or 0. LoadedUndated
	// means that something was loaded whose time is not known, such as a stream.
	NewestLoad    int64
	LoadedUndated bool
	// Saves counts the checkpoints. Late means that one came after some steps, and New is the last of those
	// that had a new name.
	Saves int
	Late  bool
	New   string
	// SavedFile means that a checkpoint went to a local file, and not only to memory or to a remote store.
	SavedFile bool
	// RETURNN is the JSON in which that has described its training.
	RETURNN string
	// Generation is the number of times that the launcher has replaced its ranks.
	Generation int
}

// History returns what is known so far.
func (s *Server) History() History {
	s.mu.Lock()
	defer s.mu.Unlock()
	history := s.history
	history.Origins = maps.Clone(history.Origins)
	return history
}

// begin keeps the highest origin: a rank that counts from 0 may only have been told nothing.
func (h *History) begin(source Counter, origin int64) {
	if earlier, known := h.Origins[source]; !known || origin > earlier {
		h.Origins[source] = origin
	}
}

// apply reports whether it understood a line.
func (h *History) apply(verb, arguments string) bool {
	first, rest, _ := strings.Cut(arguments, " ")
	switch verb {
	case "origin":
		origin, err := strconv.ParseInt(first, 10, 64)
		source, known := map[string]Counter{"": Beats, "optimizer": Optimizer}[rest]
		if err != nil || !known {
			return false
		}
		h.begin(source, origin)
	case "loaded":
		h.Loaded = true
		h.LoadedUndated = h.LoadedUndated || first == "undated"
		if changed, err := strconv.ParseInt(rest, 10, 64); err == nil && first == "file" {
			h.NewestLoad = max(h.NewestLoad, changed)
		}
	case "saved":
		h.Saves++
		h.SavedFile = h.SavedFile || first == "file"
		if first == "late" {
			h.Late = true
			_ = json.Unmarshal([]byte(rest), &h.New)
		}
	case "returnn":
		h.RETURNN = arguments
	default:
		return false
	}
	return true
}
