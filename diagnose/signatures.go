package diagnose

import (
	"path"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/probes/stacks"
)

// kind is what a thread is doing. Where several frames of a stack have one, the first listed here wins.
type kind int

const (
	aborting kind = iota
	readingInput
	tearingDown
	locking
	onStorage
	meeting    // at a rendezvous
	collective // includes sends and receives
	loading
	onDevice
	inBackward
	spinning
	other
)

// signature recognises a frame. Both patterns must match; one that is missing matches anything.
type signature struct {
	kind           kind
	function, file lazy.Pattern
	// operation names the communication. "$1" stands for the function pattern's group.
	operation string
	// open marks an operation that does not involve a whole group, or that only polls.
	open bool
	// vague marks a name that counts only if no frame further in has given one.
	vague bool
}

var re = lazy.Compile

var c10d = re(`(?:^|/)(?:distributed_c10d|_functional_collectives)\.py$`)

// signatures is tried in order, and the first match wins.
var signatures = []signature{
	{kind: aborting, function: re(`\bncclCommAbort$|ProcessGroupNCCL::abort|^_abort_process_group$|^P?MPI_Abort$`)},
	{kind: readingInput, function: re(`^_?cmdloop$|^interaction$`), file: re(`(?:^|/)(?:pdb|cmd)\.py$`)},
	{kind: readingInput, function: re(`^builtin_input(?:_impl)?$|^PyOS_Readline$`)},

	{kind: tearingDown, function: re(`^destroy_process_group$|^P?MPI_Finalize$|^ncclComm(?:Destroy|Finalize)$|^_?Py_Finalize|^Py_Exit$`)},
	{kind: tearingDown, function: re(`^(?:__GI_)?exit$|^__run_exit_handlers$`), file: re(`libc[.-]|exit\.c$`)},
	{kind: tearingDown, function: re(`^_shutdown$|^_exit_function$`), file: re(`(?:^|/)(?:threading|util)\.py$`)},

	{kind: locking, function: re(`acquire`), file: re(`(?:^|/)filelock[/.]`)},
	{kind: locking, function: re(`^wait$`), file: re(`(?:^|/)file_baton\.py$`)},

	{kind: meeting, function: re(`^(init_process_group|new_group)$`), file: c10d, operation: "$1"},
	{kind: meeting, function: re(`^P?(MPI_Init(?:_thread)?)$|^(ncclCommInit\w*)$`), operation: "$1$2"},
	{kind: meeting, function: re(`::(?:broadcastUniqueNCCLID|initNCCLComm)$`), operation: "NCCL's set-up"},
	{kind: meeting, function: re(`^next_rendezvous$`), operation: "torchrun's rendezvous"},

	{kind: collective, function: re(`^(i?send|i?recv)(?:_object_list)?$`), file: c10d, operation: "$1", open: true},
	{kind: collective, function: re(`^(all_\w+|broadcast\w*|(?:monitored_)?barrier|reduce\w*|gather\w*|scatter\w*)$`), file: c10d, operation: "$1"},
	{kind: collective, function: re(`^c10d::Reducer::finalize_backward$`), operation: "all_reduce"},
	{kind: collective, function: re(`^P?(MPI_(?:Barrier|Bcast|(?:Allg|G)atherv?|Scatterv?|Alltoall[vw]?|(?:Allr|R)educe\w*|(?:Exs|S)can))$`), operation: "$1"},
	{kind: collective, function: re(`^P?(MPI_(?:\w*[sS]end\w*|M?[rR]ecv|\w*[pP]robe|Wait\w*|Test\w*|Win_\w+|Comm_(?:split|dup|create)\w*))$`), operation: "$1", open: true},
	{kind: collective, function: re(`(?i)nccl_?(AllReduce|AllGather|ReduceScatter|Broadcast|Reduce|Send|Recv)`), operation: "nccl$1", open: true},
	{kind: collective, function: re(`^c10d::(?:\w+::)*\w*Work\w*::(?:wait|synchronize)|^c10d::(?:ProcessGroupGloo::|Reducer::sync_bucket_indices|broadcast_coalesced|verify_params)`), open: true},
	{kind: collective, function: re(`^(all_?reduce|all_?gather|barrier)$`), file: re(`\.py$`), operation: "$1", open: true, vague: true},
	{kind: collective, function: re(`^nccl[A-Z]`), open: true},
	{kind: collective, file: re(`(?:^|/)(?:libnccl|libmpi|libmpich|libopen-pal|libucp|libfabric)[.-]`), open: true},

	{kind: loading, function: re(`^(?:_try)?_get_data$`), file: re(`(?:^|/)(?:stateful_)?dataloader\.py$`)},
	{kind: loading, function: re(`^_launch$`), file: re(`(?:^|/)popen_(?:spawn_posix|forkserver)\.py$`)},

	{kind: onDevice, function: re(`^cu(?:da)?[A-Z][a-z]`)},
	{kind: onDevice, file: re(`(?:^|/)libcuda\.so`)},
	{kind: onDevice, function: re(`^synchronize$`), file: re(`torch/cuda/`)},

	{kind: inBackward, function: re(`^_engine_run_backward$|^THPEngine_run_backward$|^c10::ivalue::Future::wait$`)},
	{kind: spinning, function: re(`^(?:__)?sched_yield$|^pthread_spin_lock$|^gomp_\w*barrier_wait|^__kmp_\w*(?:wait|yield)`)},
}

// signatureOf is asked about the same few frames again and again, by every rank and every recursion.
func signatureOf(frame stacks.Frame) *signature { return lookUp([2]string{frame.Function, frame.File}) }

var lookUp = lazy.Memo(func(frame [2]string) *signature {
	function, file := frame[0], frame[1]
	for i, s := range signatures {
		if s.file.Matches(file) && s.function.Matches(function) {
			return &signatures[i]
		}
	}
	return nil
})

func (s *signature) operationOf(frame stacks.Frame) string {
	if !strings.Contains(s.operation, "$") {
		return s.operation
	}
	return string(s.function().ExpandString(nil, s.operation, frame.Function, s.function().FindStringSubmatchIndex(frame.Function)))
}

var (
	// transferring matches the innermost frame of a thread that moves data inside a collective.
	transferring = re(`mem(?:cpy|move)|process_vm_|^ompi_op_|^opal_convertor|^MPIR_(?:Localcopy|Reduce_local|Typerep)`)
	// compiling matches the libraries in which the CUDA driver does long work on the CPU.
	compiling = re(`libnvidia-(?:ptxjitcompiler|nvvm|gpucomp)`)
	// takingGIL matches a frame of a thread that waits for the GIL.
	takingGIL = re(`^take_gil$|^PyEval_RestoreThread$|^PyGILState_Ensure$|^_PyThreadState_Attach$`)
	// storageWait matches the kernel function in which a thread waits for a file system.
	storageWait = re(`nfs|rpc_wait|fuse|request_wait_answer|lustre|ptlrpc|^(?:ll|cl|osc)_|cxi|gpfs|ceph|folio_wait|wait_on_page|io_schedule|jbd2|xfs|percpu_rwsem`)
	// logFile matches files whose growth is no sign of work.
	logFile = re(`(?i)\.(?:log|out|err|wandb)(?:\.\d+)?$|(?:^|[/._-])logs?(?:[._-][^/]*)?$|tfevents|^/(?:dev/|proc/|sys/|memfd:)|std(?:out|err)`)

	library        = re(`(?:site|dist)-packages/|/lib/python3|^<frozen|/stepwatch/_\w+\.py$`)
	systemLibrary  = re(`^$|^\[|^(?:lib|ld-|mca_)|^python[\d.]*t?$|\.cpython-|\.abi3\.`)
	systemFunction = re(`^(?:_|(?:std|at|c10d?|torch|pybind11|gloo)::)`)
	systemSource   = re(`sysdeps/|^/usr/|nptl/`)

	// mpiLaunchers have nothing left to do once their ranks have gone.
	mpiLaunchers = re(`^(?:mpirun|mpiexec|orterun|prterun|hydra_pmi)`)
	// remoteLaunchers start ranks that are not their children.
	remoteLaunchers = re(`^(?:srun|ssh|pdsh|jsrun|aprun)$`)
)

// IsLauncher reports whether a process of this name only ever starts ranks, and is none itself.
func IsLauncher(name string) bool {
	return mpiLaunchers.Matches(name) || remoteLaunchers.Matches(name)
}

// isOwn reports whether a frame is likely to be the user's code.
func isOwn(frame stacks.Frame) bool {
	switch {
	case !frame.Native:
		return !library.Matches(frame.File)
	case frame.Function == "" || frame.Function == "_start" || signatureOf(frame) != nil:
		return false
	case frame.File == "" || frame.Line > 0: // as gdb shows the executable, or code with debug information
		return !systemSource.Matches(frame.File) && !systemFunction.Matches(frame.Function)
	}
	return !systemLibrary.Matches(path.Base(frame.File))
}
