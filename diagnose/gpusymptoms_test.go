package diagnose_test

import (
	"testing"

	"stepwatch/diagnose"
	"stepwatch/probes"
)

func TestSymptomsOf(t *testing.T) {
	const watchdog = "Watchdog caught collective operation timeout"
	hang := probes.Symptoms{HungOnGPU: true, SuspectCopies: true}
	suspect := probes.Symptoms{SuspectCopies: true}
	for _, test := range []struct {
		name    string
		cause   diagnose.Cause
		stepped bool
		printed string
		want    probes.Symptoms
	}{
		{name: "a collective hangs after a step", cause: diagnose.CollectiveHang, stepped: true, want: hang},
		{name: "a device hangs", cause: diagnose.DeviceHang, want: hang},
		{name: "a GPU has a fault", cause: diagnose.GPUFault, printed: "out of memory", want: hang},
		{name: "out of memory", cause: diagnose.OOM},
		{
			name: "NCCL is out of memory", cause: diagnose.Crash,
			printed: "ncclUnhandledCudaError: Cuda failure 2 'out of memory'",
		},
		{name: "a missing file", cause: diagnose.Crash, printed: "FileNotFoundError: data"},
		{name: "the first collective times out", cause: diagnose.Crash, printed: watchdog, want: suspect},
		{name: "a later collective times out", cause: diagnose.Crash, stepped: true, printed: watchdog},
		{name: "a rank dies in CUDA", cause: diagnose.RankDied, printed: "an illegal memory access", want: suspect},
		{name: "a rank dies in silence", cause: diagnose.RankDied},
		{name: "the data loader is stuck", cause: diagnose.Dataloader},
		{name: "the storage is stuck", cause: diagnose.Storage},
		{name: "the job waits for input", cause: diagnose.InputWait},
		{name: "the output is blocked", cause: diagnose.OutputBlocked},
		{name: "an unexplained stall before the first step", cause: diagnose.Unknown, want: suspect},
		{name: "an unexplained stall after a step", cause: diagnose.Unknown, stepped: true},
	} {
		got := diagnose.SymptomsOf(test.cause, test.stepped, []diagnose.ErrorLine{{Text: test.printed}})
		if got != test.want {
			t.Errorf("%s: got %+v, want %+v", test.name, got, test.want)
		}
	}
}
