// Package node senses and acts on one node. It starts the job, reads the job's progress, samples its processes and
// ends them. It judges nothing: it reports facts as plain data, and packages diagnose, restart and machine judge them.
//
// The leader's way in is the interface Service (service.go). LocalService carries its calls out on this node: it starts
// attempts in service_launch.go, answers Status in service_local.go, and answers looks, kills and probes in
// service_calls.go. Behind LocalService is a Node, which lasts for a run and launches one Attempt after another.
//
// attempt.go puts an Attempt together from parts that each have one job:
//
//   - privateFolder (folder.go) holds the sockets and the Python client.
//   - heartbeats (heartbeats.go) is the socket on which the job's processes report.
//   - jobOutput (output.go) relays and reads what the job prints.
//   - jobProcesses (processes.go) lists the processes, and its census (census.go, ranks.go) knows which are ranks,
//     and which ranks have ended (rankexits.go).
//   - progressReader (progress.go) polls all sources of progress, and its stepMerger (steps.go) merges them. Its
//     stepCounter (stepcount.go) counts the steps for the step rate, and nanloss.go follows a loss that stays NaN.
//   - surveyor (survey.go, surveystacks.go) finds out from outside what the job runs, whether it has the hook
//     (missinghook.go), how far its loops have come (trainingloops.go), and whether it has ranks elsewhere
//     (outofsight.go).
//   - sampler (sample.go, reading.go, ask.go) takes this node's part of a look.
//   - terminator (kill.go) ends the processes, once they have written their checkpoints (saving.go).
//   - kernelDumps (kernels.go) finds out which GPU kernels are running, just before a kill.
//   - holds (holds.go) keeps the job alive while it saves: for a rescue (rescue.go), which journal.go can undo, or on a
//     signal before the time limit (savesignal.go).
//   - sharedMemory (shm.go) removes what killed processes leave in /dev/shm.
//   - warmStart (warmstart.go) starts the job from the standby that standbyhost.go keeps, under --warm-restart.
//
// pythonpath.go and apptainer.go get the hook into the job. result.go, resume.go, checkpointsearch.go,
// halfwritten.go and finalfailures.go gather the facts about an attempt that has ended. The files foreign*.go sample
// processes that were started without stepwatch, for "stepwatch dump".
package node
