package diagnose

import (
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/probes/stacks"
)

// threadKind says what a thread is doing. If the frames of one stack suggest several kinds, the lowest kind wins.
type threadKind int

const (
	// kindAborting is a thread that aborts a communicator, as ranks do after another rank has failed.
	kindAborting threadKind = iota
	// kindReadingInput is a thread that waits at a prompt or a breakpoint.
	kindReadingInput
	// kindExiting is a thread that shuts down its communicators, the interpreter or the process.
	kindExiting
	// kindFileLock is a thread that waits for a file lock.
	kindFileLock
	// kindStorage is a thread that waits for a file system.
	kindStorage
	// kindRendezvous is a thread that waits for other ranks in order to set up a process group or a communicator.
	kindRendezvous
	// kindCollective is a thread in a collective, a send or a receive.
	kindCollective
	// kindDataLoader is a thread that waits for a worker of a data loader.
	kindDataLoader
	// kindCUDA is a thread in a call of CUDA, or of AMD's HIP or HSA.
	kindCUDA
	// kindBackward is a thread that waits for PyTorch's backward pass.
	kindBackward
	// kindSpinning is a thread in a spin lock or an OpenMP barrier, or one that yields the CPU.
	kindSpinning
	// kindOther is a thread that no rule recognises.
	kindOther
)

// isSpecific reports whether the kind says what the thread waits for.
func (k threadKind) isSpecific() bool { return k < kindBackward }

// mayBusyWait reports whether a thread of this kind may use CPU time while it only waits.
func (k threadKind) mayBusyWait() bool {
	return k == kindAborting || k == kindRendezvous || k == kindCollective || k == kindCUDA || k == kindSpinning
}

// frameRule recognises a stack frame. Both patterns must match, and a nil pattern matches anything.
type frameRule struct {
	kind     threadKind
	function lazy.Pattern
	file     lazy.Pattern
	// operation names the communication. "$1" stands for the first group of the function pattern.
	operation string
	// partial marks an operation that may involve only part of a process group, or that only polls.
	partial bool
	// fallback means that operation counts only if no inner frame has named an operation.
	fallback bool
	// closesCommunicators marks a part of the exit that may wait for the other ranks.
	closesCommunicators bool
}

// operationOf names the communication of a frame that the rule matches.
func (rule *frameRule) operationOf(frame stacks.Frame) string {
	if !strings.Contains(rule.operation, "$") {
		return rule.operation
	}
	pattern := rule.function()
	groups := pattern.FindStringSubmatchIndex(frame.Function)
	return string(pattern.ExpandString(nil, rule.operation, frame.Function, groups))
}

// builtinFrameRules returns the table of known frames. The first row that matches a frame wins.
func builtinFrameRules() []frameRule {
	re := lazy.Compile
	torchDistributed := re(`(?:^|/)(?:distributed_c10d|_functional_collectives)\.py$`)
	dataLoader := re(`(?:^|/)(?:stateful_)?dataloader\.py$`)
	return []frameRule{
		{
			kind:     kindAborting,
			function: re(`\bncclCommAbort$|ProcessGroupNCCL::abort|^_abort_process_group$|^P?MPI_Abort$`),
		},

		{kind: kindReadingInput, function: re(`^_?cmdloop$|^interaction$`), file: re(`(?:^|/)(?:pdb|cmd)\.py$`)},
		{kind: kindReadingInput, function: re(`^builtin_input(?:_impl)?$|^PyOS_Readline$`)},

		{
			kind:                kindExiting,
			function:            re(`^destroy_process_group$|^P?MPI_Finalize$|^ncclComm(?:Destroy|Finalize)$`),
			closesCommunicators: true,
		},
		{kind: kindExiting, function: re(`^_?Py_Finalize|^Py_Exit$`)},
		{kind: kindExiting, function: re(`^(?:__GI_)?exit$|^__run_exit_handlers$`), file: re(`libc[.-]|exit\.c$`)},
		{kind: kindExiting, function: re(`^_shutdown$|^_exit_function$`), file: re(`(?:^|/)(?:threading|util)\.py$`)},

		{kind: kindFileLock, function: re(`acquire`), file: re(`(?:^|/)filelock[/.]`)},
		{kind: kindFileLock, function: re(`^wait$`), file: re(`(?:^|/)file_baton\.py$`)},

		{
			kind:      kindRendezvous,
			function:  re(`^(init_process_group|new_group)$`),
			file:      torchDistributed,
			operation: "$1",
		},
		{kind: kindRendezvous, function: re(`^P?(MPI_Init(?:_thread)?)$|^(ncclCommInit\w*)$`), operation: "$1$2"},
		{
			kind:      kindRendezvous,
			function:  re(`::(?:broadcastUniqueNCCLID|initNCCLComm|getNCCLComm)$`),
			operation: "NCCL's set-up",
		},
		{kind: kindRendezvous, function: re(`^next_rendezvous$`), operation: "torchrun's rendezvous"},

		{
			kind:      kindCollective,
			function:  re(`^(i?send|i?recv)(?:_object_list)?$`),
			file:      torchDistributed,
			operation: "$1",
			partial:   true,
		},
		{
			kind:      kindCollective,
			function:  re(`^(all_\w+|broadcast\w*|(?:monitored_)?barrier|reduce\w*|gather\w*|scatter\w*)$`),
			file:      torchDistributed,
			operation: "$1",
		},
		{
			kind:      kindCollective,
			function:  re(`^(?:barrier|broadcast_from_rank_zero)$`),
			file:      re(`/ray/train/.*/collective_impl\.py$`),
			operation: "Ray Train's barrier",
			partial:   true,
		},
		{kind: kindCollective, function: re(`^c10d::Reducer::finalize_backward$`), operation: "all_reduce"},
		{
			kind: kindCollective,
			function: re(`^P?(MPI_(?:Barrier|Bcast|(?:Allg|G)atherv?|Scatterv?|Alltoall[vw]?|` +
				`(?:Allr|R)educe\w*|(?:Exs|S)can))$`),
			operation: "$1",
		},
		{
			kind: kindCollective,
			function: re(`^P?(MPI_(?:\w*[sS]end\w*|M?[rR]ecv|\w*[pP]robe|Wait\w*|Test\w*|Win_\w+|` +
				`Comm_(?:split|dup|create)\w*))$`),
			operation: "$1",
			partial:   true,
		},
		{
			kind:      kindCollective,
			function:  re(`(?i)nccl_?(AllReduce|AllGather|ReduceScatter|Broadcast|Reduce|Send|Recv)`),
			operation: "nccl$1",
			partial:   true,
		},
		{
			kind: kindCollective,
			function: re(`^c10d::(?:\w+::)*\w*Work\w*::(?:wait|synchronize)|` +
				`^c10d::(?:ProcessGroupGloo::|Reducer::sync_bucket_indices|broadcast_coalesced|verify_params)`),
			partial: true,
		},
		{
			kind:      kindCollective,
			function:  re(`^(all_?reduce|all_?gather|barrier)$`),
			file:      re(`\.py$`),
			operation: "$1",
			partial:   true,
			fallback:  true,
		},
		{kind: kindCollective, function: re(`^[nr]ccl[A-Z]`), partial: true},
		{
			kind:    kindCollective,
			file:    re(`(?:^|/)(?:libnccl|librccl|libmpi|libmpich|libopen-pal|libucp|libfabric)[.-]`),
			partial: true,
		},

		{kind: kindDataLoader, function: re(`^(?:_try)?_get_(?:data|batch)$`), file: dataLoader},
		{kind: kindDataLoader, function: re(`^_launch$`), file: re(`(?:^|/)popen_(?:spawn_posix|forkserver)\.py$`)},

		{kind: kindCUDA, function: re(`^cu(?:da)?[A-Z][a-z]`)},
		{kind: kindCUDA, file: re(`(?:^|/)libcuda\.so`)},
		{kind: kindCUDA, function: re(`^(?:hip::)?i?hip[A-Z][a-z]|^hsa_|^hsaKmt|^(?:rocr|roc|amd|hip)::`)},
		{kind: kindCUDA, file: re(`(?:^|/)lib(?:amdhip64|hsa-runtime64)[.-]`)},
		{kind: kindCUDA, function: re(`^synchronize$`), file: re(`torch/cuda/`)},

		{
			kind:     kindBackward,
			function: re(`^_engine_run_backward$|^THPEngine_run_backward$|^c10::ivalue::Future::wait$`),
		},
		{kind: kindBackward, function: re(`^(?:backward|grad)$`), file: re(`(?:^|/)autograd/__init__\.py$`)},
		{
			kind:     kindSpinning,
			function: re(`^(?:__)?sched_yield$|^pthread_spin_lock$|^gomp_\w*barrier_wait|^__kmp_\w*(?:wait|yield)`),
		},
	}
}
