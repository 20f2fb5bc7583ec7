package diagnose

import (
	"time"

	"stepwatch/probes"
	"stepwatch/probes/nccl"
	"stepwatch/probes/stacks"
)

// Sample is what was seen of a job at one moment, on one node or joined from all nodes. Any field but Processes may be
// missing.
//
// A Sample is stored so that a judgement can be replayed. Its JSON keys, and those of every type that a Look or an
// Ending holds, must never change.
type Sample struct {
	Time time.Time `json:"time,omitzero"`
	// Processes lists parents before their children. Only a rank's own process carries the rank's number.
	Processes []stacks.Process `json:"processes,omitempty"`
	// WorldSize is the number of ranks in the whole job, or 0 if that is unknown.
	WorldSize int `json:"world_size,omitempty"`
	// LocalSize is the number of ranks on the nodes that the sample covers, or 0 if that is unknown.
	LocalSize int `json:"local_size,omitempty"`
	// Trainers is indexed by the pids of the processes that have counted a step or declared their rank. Other ranks are
	// known only by their environment, or are a guess. The value is the thread that has made the first step, or 0.
	Trainers map[int]int `json:"training_threads,omitempty"`
	// PythonStates holds the state of each Python process, by pid.
	PythonStates map[int]PythonState `json:"python_states,omitempty"`
	// Communicators holds NCCL's own counts of the collectives that each process has launched.
	Communicators []nccl.Communicator `json:"communicators,omitempty"`
	// Addresses has the IP addresses by which NCCL may know each node, by the Host of the node's processes.
	Addresses map[string][]string `json:"addresses,omitempty"`
	// RankExits lists the ranks that have ended, the earliest first.
	RankExits []RankExit `json:"rank_exits,omitempty"`
	// Errors are the lines of output since the last progress that report a failure.
	Errors []ErrorLine `json:"error_lines,omitempty"`
	// LoggedRanks are the ranks that have printed anything. Only the sample of a saved log has any.
	LoggedRanks []int `json:"logged_ranks,omitempty"`
	// GPUWork says which of the job's GPUs is computing. It is empty if none is.
	GPUWork string `json:"gpu_work,omitempty"`
	// GPUShared means that processes outside the job use one of the job's GPUs, so GPUWork may be theirs.
	GPUShared bool `json:"gpu_shared,omitempty"`
	// Devices names, by pid, the GPU that a process would be waiting for.
	Devices map[int]string `json:"gpus_by_pid,omitempty"`
	// Kernels has the GPU kernels that the ranks were running at the kill. Only the sample of an exit has any.
	Kernels []RankKernels `json:"kernels,omitempty"`
	// CoreDumpArmed means that stepwatch has armed CUDA's core dump. It too is set only in the sample of an exit.
	CoreDumpArmed bool `json:"core_dump_armed,omitempty"`
	// Fault is a fault on a GPU that may be the job's.
	Fault probes.Fault `json:"fault,omitzero"`
	// OOMKill describes a kill by the kernel for lack of memory. It is empty if there was none.
	OOMKill string `json:"oom_kill,omitempty"`
	// OutputBlocked means that stepwatch cannot pass the job's output on, because nobody reads it.
	OutputBlocked bool `json:"output_blocked,omitempty"`
	// Outputs are the output streams, as /proc names them, that the job writes to without going through stepwatch.
	Outputs []string `json:"direct_outputs,omitempty"`
	// SilentNodes names the nodes that do not answer.
	SilentNodes []string `json:"silent_nodes,omitempty"`
	// KilledNodes names the nodes whose stepwatch was killed.
	KilledNodes []string `json:"killed_nodes,omitempty"`
	// RanksOutOfSight means that some ranks may run on further nodes, of which nothing is known.
	RanksOutOfSight bool `json:"ranks_out_of_sight,omitempty"`
	// Phases has the phase that each rank has declared, by rank.
	Phases map[int]string `json:"phases,omitempty"`
	// ReplaceableRankMissingSince is when a look first missed a rank that the launcher would start again by
	// itself. It is zero if no such rank is missing.
	ReplaceableRankMissingSince time.Time `json:"replaceable_rank_missing_since,omitzero"`
	// Interactive means that standard input is a terminal.
	Interactive bool `json:"interactive,omitempty"`
}

// PythonState is what is known of the inside of a Python process.
type PythonState struct {
	// Error is the exception that has ended the script.
	Error string `json:"uncaught_exception,omitempty"`
	// ErrorLocation is where Error was raised, or is empty.
	ErrorLocation string `json:"exception_location,omitempty"`
	// Handling is the exception that the script is handling, as in a finally block.
	Handling string `json:"handled_exception,omitempty"`
	// Rendezvous is set while the process waits in init_process_group.
	Rendezvous *stacks.Rendezvous `json:"rendezvous,omitempty"`
	// Joined has the number of the last collective that the process has issued, by process group. Nil means that the
	// process did not answer, which differs from an empty answer, so the stored form keeps an empty map.
	Joined map[string]int64 `json:"last_issued,omitzero"`
	// Pending lists the operations that the process has issued and that have not finished, the oldest first.
	Pending []Operation `json:"pending,omitempty"`
	// Returns grows from one look to the next if the main thread has run any Python code in between. If it stays the
	// same, that thread has been in one native call all the while. Nil means that this is unknown.
	Returns *int64 `json:"returns,omitempty"`
	// Requests counts the HTTP requests of the threads that have lately made any, by the kernel's id of the thread.
	Requests map[int]Requests `json:"requests,omitempty"`
	// Failures lists the last threads, tasks and children that have failed while the process ran on, the oldest first.
	Failures []BackgroundFailure `json:"background_failures,omitempty"`

	// waitsInPending means that there is no stack of the moment, and the rank is taken to wait in Pending.
	waitsInPending bool
}

// Requests counts the outcomes of one thread's HTTP requests.
type Requests struct {
	// Succeeded counts the replies with a status below 400.
	Succeeded int64 `json:"succeeded,omitempty"`
	// Failed counts the other replies, and the requests that ended in an exception, such as a timeout.
	Failed int64 `json:"failed,omitempty"`
	// LastFailure describes the outcome of the last request, as in "HTTP 503 from example.org:443". It is empty if
	// that request has succeeded.
	LastFailure string `json:"last_failure,omitempty"`
}

// BackgroundFailure is the end of a thread, a task or a child process, which the process may still be waiting for.
type BackgroundFailure struct {
	// Subject names what has failed, as in "thread writer", "task fetch" or "child 4711 (ForkPoolWorker-2)".
	Subject string `json:"subject"`
	// Error is the exception, as "Type: message". It is empty for a child.
	Error string `json:"error,omitempty"`
	// Location is where the exception was raised, as in "write_events (train.py:12)".
	Location string `json:"location,omitempty"`
	// Status is how a child has ended, as in "SIGKILL" or "exit code 1".
	Status string    `json:"status,omitempty"`
	Time   time.Time `json:"time,omitzero"`
}

// RankKernels is what a core dump of one rank's GPU has shown.
type RankKernels struct {
	Rank int `json:"rank"`
	// Names has the demangled names of the kernels that were running. It is empty if no kernel was.
	Names []string `json:"kernel_names,omitempty"`
}

// asStored returns a time as it comes back from storage: without its monotonic reading, and in UTC. The rules pass a
// time through asStored before they compare, subtract or return that time, so that a replay gives the same result.
// One side of a comparison is enough, because Go uses monotonic readings only if both sides have one.
func asStored(t time.Time) time.Time { return t.UTC() }
