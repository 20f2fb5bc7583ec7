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
//   - jobProcesses (processes.go) lists the processes, and its census (census.go, ranks.go) knows which are ranks.
//   - progressReader (progress.go) polls all sources of progress, and its stepMerger (steps.go) merges them.
//   - surveyor (survey.go, surveystacks.go) finds out from outside what the job runs, whether it has the hook
//     (missinghook.go), how far its loops have come (trainingloops.go), and whether it has ranks elsewhere
//     (outofsight.go).
//   - sampler (sample.go) takes this node's part of a look.
//   - terminator (kill.go) ends the processes, once they have written their checkpoints (saving.go).
//   - sharedMemory (shm.go) removes what killed processes leave in /dev/shm.
//   - warmStart (warmstart.go) starts the job from the standby that standbyhost.go keeps, under --warm-restart.
//
// pythonpath.go and apptainer.go get the hook into the job. result.go, resume.go, checkpointsearch.go and
// finalfailures.go gather the facts about an attempt that has ended.
package node
