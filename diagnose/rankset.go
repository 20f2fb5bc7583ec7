package diagnose

import (
	"iter"
)

// maxWorldSize bounds the lists that a nonsensical world size or range could ask for.
const maxWorldSize = 1 << 20

// RankSet is a set of ranks, written as arithmetic progressions. The process groups of a large job are such
// progressions, so a set's size in memory does not grow with the job.
type RankSet []RankRange

// RankRange is the Count ranks First, First+Stride, First+2*Stride and so on.
type RankRange struct {
	First  int `json:"first"`
	Count  int `json:"count"`
	Stride int `json:"stride"`
}

// RankSetOf returns the set of some ranks, which may come in any order.
func RankSetOf(ranks []int) RankSet {
	var set RankSet
	for _, rank := range sortedSet(ranks) {
		if len(set) == 0 || !set[len(set)-1].extend(rank) {
			set = append(set, RankRange{First: rank, Count: 1, Stride: 1})
		}
	}
	return set
}

// extend adds a higher rank to the range if that rank continues the progression.
func (r *RankRange) extend(rank int) bool {
	if r.Count == 1 {
		r.Stride = rank - r.First
	}
	if rank != r.First+r.Count*r.Stride {
		return false
	}
	r.Count++
	return true
}

// All yields the ranks of the set, range by range.
func (s RankSet) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, r := range s {
			for i := range min(r.Count, maxWorldSize) {
				if !yield(r.First + i*r.Stride) {
					return
				}
			}
		}
	}
}
