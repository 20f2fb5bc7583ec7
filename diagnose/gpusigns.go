package diagnose

import "slices"

// This file has the signs of work on a GPU.
//
// A GPU's load cannot tell work from a hang. A kernel in an endless loop over memory draws as much power as a training,
// many small kernels draw as little as an idle GPU, and the load may be another user's. What differs is whether the
// host's calls return.

// gpuSign finds the work of a GPU for which the thread waits.
func (c threadChange) gpuSign() sign {
	if !c.process.now.CUDA || !c.runsProgram() {
		return sign{}
	}
	if c.class.kind == kindCUDA && c.hasReturnedFromCUDA() {
		return c.sign("gets its results from the GPU, in " + c.class.describe())
	}
	if !c.mayWaitForGPU() {
		return sign{}
	}
	load := c.sign(c.process.sample.GPUWork)
	load.onlyGPULoad = true
	if load.strength == signAwaited && c.staysInOneCall() {
		load.strength = signGPUBusyInSameCall
	}
	return load
}

// hasReturnedFromCUDA reports whether a thread that waits in CUDA is known to be in another call than at the last look.
func (c threadChange) hasReturnedFromCUDA() bool {
	// A call that only asks whether the GPU has finished returns even if the GPU hangs.
	if slices.ContainsFunc(c.now.Frames, c.class.rules.isCUDAQuery) {
		return false
	}
	ranPython, known := c.hasRunPython()
	return c.isInNativeLoopOverKernels() || ranPython || !known && c.loopHasAdvanced
}

// isInNativeLoopOverKernels recognises a native loop that waits for one kernel after another. It reports whether the
// native functions between Python and the call of CUDA have had new variables twice in a row.
func (c threadChange) isInNativeLoopOverKernels() bool {
	tracker := c.process.tracker
	isNew := false
	for _, frame := range c.class.stableFrames()[1:] {
		if isPython(frame) {
			break
		}
		if !frame.Guessed && tracker.remember(localsFact{threadID: c.now.ID, value: frame.Locals}) {
			isNew = true
		}
	}
	return tracker.trueTwiceInARow(newVariablesAroundCUDA, c.now.ID, isNew)
}

// staysInOneCall reports whether the thread is known to be in the same call as at the last look.
func (c threadChange) staysInOneCall() bool {
	if ranPython, known := c.hasRunPython(); known {
		return !ranPython
	}
	return c.now.Runnable > 0 && !c.wasScheduled()
}

// hasRunPython reports whether the thread has run any Python code since the last look. The hook reports that only for a
// main thread.
func (c threadChange) hasRunPython() (ranPython, known bool) {
	before := c.process.pythonBefore.Returns
	now := c.process.pythonNow.Returns
	if !c.isMain || before == nil || now == nil {
		return false, false
	}
	return *now != *before, true
}

// mayWaitForGPU reports whether the load of the job's GPUs may be work that this thread waits for.
func (c threadChange) mayWaitForGPU() bool {
	switch {
	case c.class.kind == kindCUDA, c.class.kind == kindCollective, c.class.kind == kindBackward:
		return true
	case c.class.kind.isSpecific() || c.class.isStopped():
		return false
	case c.now.Call == nil:
		return c.isMain && !c.process.sample.GPUShared
	case c.now.Call.Name == "futex": // JAX, for one, waits for its GPU on a futex.
		return !c.class.isInInterpreterCall()
	}
	// A loop that polls may be asking the GPU, unless the load can be another job's.
	return c.isMain && c.class.isPolling() && !c.process.sample.GPUShared
}
