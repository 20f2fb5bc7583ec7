package diagnose

// errorRule says what an error message means.
type errorRule struct {
	// messages are regular expressions, any of which may match. Each should hold a literal text of some length, by
	// which the lines of a large log are searched quickly.
	messages []string
	cause    Cause
	// secondary marks an error that only follows from another failure: what a rank prints when another rank has
	// failed, or what a launcher prints when a rank has failed.
	secondary bool
	// timeout marks a secondary error with which a rank gives up its wait for other ranks.
	timeout bool
	// fromLauncher marks a secondary error that no rank prints.
	fromLauncher bool
	// harmless marks a message that is never the reason for a failure.
	harmless bool
	// noRetryReason says why a restart cannot help. It is empty if a restart may help.
	noRetryReason string
	// isTypo marks an error that its author understands at a glance. If such an error comes before the first step,
	// stepwatch prints no explanation.
	isTypo bool
	retry  retryPolicy
}

// isKnown reports whether the rule is a row of the table, and not the default for any other error.
func (r errorRule) isKnown() bool { return len(r.messages) > 0 }

// retryPolicy says whether an error is worth a restart before the job's first step, when most errors are typos.
type retryPolicy int

const (
	// retryAfterAStep is for an error that is worth a restart only if the job has made a step.
	retryAfterAStep retryPolicy = iota
	// retryOnce is for an error that is usually a bug, but may be a race.
	retryOnce
	// retryAlways is for an error that comes from the environment, and is usually temporary.
	retryAlways
	// retryLater is retryAlways for a remote service, which needs time to recover.
	retryLater
)

// builtinErrorRules returns the table of known errors. The first row that matches a message wins. A message may end
// with the exception that has caused it, so the rows that name a cause come before those for its consequences.
func builtinErrorRules() []errorRule {
	return []errorRule{
		{
			messages: []string{
				`ChildFailedError`, `CalledProcessError: Command .*(?:python|torchrun|deepspeed|srun|mpirun)`,
				`ProcessRaisedException`, `ProcessExitedException`, `SignalException`,
			},
			secondary:    true,
			fromLauncher: true,
		},

		{
			messages: []string{
				`uncorrectable (?:ECC|NVLink) error\b`, `CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE`,
				`GPU is lost`, `fallen off the bus`, `Unable to determine the device handle`,
				`Invalid access of peer GPU memory over nvlink or a hardware error`,
				`hipErrorECCNotCorrectable`, `HW Exception by GPU node`,
			},
			cause: GPUFault,
			retry: retryOnce,
		},

		{
			messages: []string{
				`insufficient shared memory`, `workers are out of shared memory`, `creating shared memory segment`,
				`(?i)failed to extend /dev/shm`, `unable to (?:write to|resize) file </torch_`,
				`unable to allocate shared memory`, `NCCL WARN Call to posix_fallocate failed`,
			},
			cause:         Crash,
			noRetryReason: "/dev/shm is too small",
		},
		{messages: []string{`No space left on device`}, cause: Crash, noRetryReason: "the disk is full"},
		{
			messages:      []string{`(?i)(?:Disk|Disc) quota exceeded`, `EDQUOT`, `\[Errno 122\]`},
			cause:         Crash,
			noRetryReason: "the disk quota is exceeded",
		},
		{
			messages:      []string{`insufficient_quota`, `(?i)storage (?:quota|limit) (?:exceeded|reached)`},
			cause:         Crash,
			noRetryReason: "the quota of a service is used up",
		},

		{
			messages: []string{
				`(?i)out of memory`, `^MemoryError`, `ArrayMemoryError`, `OutOfMemoryError`, `can't allocate memory`,
				`Cannot allocate memory`, `std::bad_alloc`, `_ERROR_OUT_OF_MEMORY`, `hipErrorOutOfMemory`,
				`_STATUS_ALLOC_FAILED`, `OOM when allocating tensor`, `HSA_STATUS_ERROR_OUT_OF_RESOURCES`,
				`RESOURCE_EXHAUSTED: .*(?:alloc|memory)`, `Failed to CUDA (?:host |c)alloc`,
			},
			cause: OOM,
			retry: retryOnce,
		},

		{messages: serviceOutages(), cause: Crash, retry: retryLater},

		{
			messages: []string{
				`PytorchStreamWriter failed`, `inline_container\.cc:\d+\] \. unexpected pos`, `Error while serializing`,
				`(?i)failed to (?:save|write) (?:the )?checkpoint`,
				`RuntimeError: File \S+ cannot be opened`,
				`basic_ios::clear: iostream error`, // This is all that torch.save says in recent versions.
			},
			cause:         Crash,
			noRetryReason: "a checkpoint could not be written",
		},
		{
			messages:      []string{`PytorchStreamReader failed`, `Error while deserializing header`},
			cause:         Crash,
			noRetryReason: "a checkpoint is damaged",
		},
		{
			messages:      []string{`device-side assert triggered`},
			cause:         Crash,
			noRetryReason: "a kernel's assertion has failed",
		},
		{
			messages:      []string{`Detected mismatch between collectives`},
			cause:         CollectiveMismatch,
			noRetryReason: "the ranks call different collectives",
		},
		{
			messages: []string{
				`illegal memory access`, `unspecified launch failure`,
				`CUDA error: (?:unknown error|misaligned address)`,
				`an illegal instruction was encountered`, `CUDA_ERROR_(?:ILLEGAL_ADDRESS|LAUNCH_FAILED)`,
				`Memory access fault by GPU`, `HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL)`,
			},
			cause: Crash,
			retry: retryOnce,
		},
		{
			messages: []string{
				`(?i)address already in use`, `EADDRINUSE`, `busy or unavailable`, `Stale file handle`,
				`Temporary failure in name resolution`,
			},
			cause: Crash,
			retry: retryAlways,
		},

		{
			messages: []string{
				`Watchdog caught collective operation timeout`, `Timed out waiting \d+ms`, `Operation timed out!`,
				`dump signal due to a collective timeout`, `Timeout at NCCL work: `,
				`NCCL operation timed out`, `Application timeout caused pair closure`,
				`failed to pass monitoredBarrier`,
				`(?:Dist\w+|Runtime)Error: .*wait timeout after \d+ms`, `(?:Dist\w+|Runtime)Error: .*Socket Timeout`,
			},
			secondary: true,
			timeout:   true,
		},
		{
			messages: []string{
				`seconds waiting for clients\. \d+/\d+ clients joined`, `client socket has timed out after`,
				`Timed out initializing process group`, `RendezvousTimeoutError`,
				`Barrier timed out.*PjRT_Client_Connect`,
			},
			cause: Rendezvous,
		},
		{
			messages: []string{
				`remote process exited`, `Connection (?:closed|reset) by (?:remote )?peer`, `Broken pipe`,
				`(?i)Failed to recv`, `communicator was aborted`, `Some NCCL operations have failed or timed out`,
				`RendezvousConnectionError`, `RendezvousClosedError`, `Terminating process because the JAX distributed`,
				`stopped sending heartbeats`, `task:\d+ heartbeat timeout`,
				`^KeyboardInterrupt`, `(?i)last enqueued (?:NCCL )?work: `,
			},
			secondary: true,
		},

		{messages: []string{`watchdog got stuck for \d+ seconds`, `Heartbeat monitor timed out`}, cause: DeviceHang},
		{messages: []string{`DataLoader worker \(pid.* (?:is killed by|exited unexpectedly)`}, cause: Crash},
		{
			messages: []string{
				`Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction|Floating)`,
				`^Signal: (?:Segmentation fault|Bus error)`, `Caught signal \d+ \(`,
				`\*\*\* SIG(?:SEGV|BUS) .*received`,
				`ActorDiedError`, `WorkerCrashedError`, `The actor died unexpectedly`,
			},
			cause: RankDied,
		},
		{
			messages: []string{
				`^NameError: `, `^UnboundLocalError: `, `^SyntaxError`, `^IndentationError: `, `^TabError: `,
				`^ModuleNotFoundError: `,
			},
			cause:         Crash,
			noRetryReason: "the script has an error that a restart cannot fix",
			isTypo:        true,
		},
		// These lines of native programs and of shells say no more than that they are errors.
		{
			messages: []string{
				`Assertion .* failed`, `can't open file `, `: command not found$`,
				`error while loading shared libraries`,
				`(?i)^(?:cuda|hip|nccl) (?:error|failure)\b`,
			},
			cause: Crash,
		},
	}
}

// serviceOutages returns what the clients of model hubs and of object stores print for a rate limit, a timeout or an
// error of the server. A refusal, such as 401 or 404, is left out because a retry would be refused too.
func serviceOutages() []string {
	return []string{
		// requests, httpx, urllib and aiohttp
		`\b(?:408|429) Client Error`, `\b5\d\d Server Error`, `Server error '5\d\d`, `HTTP Error (?:408|429|5\d\d)\b`,
		`ClientResponseError: (?:408|429|5\d\d)\b`, `too many (?:429|5\d\d) error responses`,
		`(?i)\b(?:status|status[_ ]?code|error code|response code)\W{1,4}(?:429|50[0234])\b`,
		`(?i)Too ?Many ?Requests`, `(?i)Service ?Unavailable`, `(?i)Bad Gateway`, `(?i)Gateway Time-?out`,
		`(?i)Internal ?Server ?Error`, `RateLimitError`, `(?i)rate limit(?:ed| exceeded| reached)`,
		`ReadTimeout`, `ConnectTimeout`, `Read timed out`, `The (?:read|handshake) operation timed out`,
		`urlopen error .*timed out`, `FSTimeoutError`, `ServerTimeoutError`, `ServerDisconnectedError`,
		`ChunkedEncodingError`, `IncompleteRead`, `RemoteDisconnected`, `RemoteProtocolError`, `Connection aborted\.`,
		// S3, Google's and Azure's stores, and the hub's own transfer library
		`An error occurred \((?:SlowDown|InternalError|RequestTimeout|Throttling\w*|5\d\d)\)`,
		`Please reduce your request rate`, `EndpointConnectionError`, `AWS Error (?:NETWORK_CONNECTION|SLOW_DOWN)`,
		`ErrorCode:(?:ServerBusy|OperationTimedOut)`, `CAS service error`,
	}
}
