package diagnose

import "testing"

func TestPace(t *testing.T) {
	for name, c := range map[string]struct {
		isBehind  func(sample, rank int) bool
		wantRank  int
		wantShare float64
	}{
		"rank 2 half of the time": {func(n, rank int) bool { return rank == 2 && n%2 == 0 }, 2, 0.5},
		"each in turn":            {isBehind: func(n, rank int) bool { return rank == n%4 }},
		"rank 2 now and then":     {isBehind: func(n, rank int) bool { return rank == 2 && n%10 == 0 }},
		"rank 2 by a fixed count": {isBehind: func(_, rank int) bool { return rank == 2 }},
	} {
		var pace Pace
		for n := range PaceSamples {
			states := map[int]PythonState{}
			for rank := range 3 {
				states[rank] = PythonState{Joined: map[string]int64{defaultGroup: int64(5 * n)}}
				if c.isBehind(n, rank) {
					states[rank].Joined[defaultGroup]--
				}
			}
			rank, share, done := pace.Sample(states)
			if done != (n == PaceSamples-1) || done && (rank != c.wantRank || share != c.wantShare) {
				t.Errorf("%s: sample %d gives rank %d, share %v, done %v", name, n, rank, share, done)
			}
		}
	}
}
