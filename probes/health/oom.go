package health

import (
	"fmt"
	"slices"
)

// maxOOMVictims bounds the pids that are kept of processes that were killed for lack of memory.
const maxOOMVictims = 17

// oomKills holds the signs that the kernel has killed processes for lack of memory during one attempt.
type oomKills struct {
	// victims are the last pids that the kernel's log has named.
	victims []int
	// countAtLaunch is the control group's count of kills when the attempt began. Unlike the kernel's log, that count
	// is open to every user.
	countAtLaunch int
}

func (o *oomKills) addVictim(pid int) {
	o.victims = append(o.victims, pid)
	o.victims = o.victims[max(len(o.victims)-maxOOMVictims, 0):]
}

// describe says that one of the job's processes was killed, or returns "". count is the control group's count of kills.
func (o *oomKills) describe(jobPIDs []int, count int) string {
	for _, pid := range o.victims {
		if slices.Contains(jobPIDs, pid) {
			return fmt.Sprintf("the kernel has killed pid %d for lack of memory", pid)
		}
	}
	if count > o.countAtLaunch {
		return "the kernel has killed a process in the job's control group for lack of memory"
	}
	return ""
}
