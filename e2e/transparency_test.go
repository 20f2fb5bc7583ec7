package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"stepwatch/record"
	"stepwatch/supervisor/control"
)

// These tests run healthy programs with and without stepwatch, and compare the results.

// dumpUntilEnd asks for one dump after another until a job has ended. The job keeps its record in dir.
func (h *home) dumpUntilEnd(j *job, dir string) {
	const pause = 100 * time.Millisecond
	began := time.Now()
	dumps := 0
	for !j.hasEnded() && time.Since(began) < 5*waitLimit() {
		run, err := record.Read(h.path(dir))
		if err == nil {
			_, err = control.Send(run, control.Dump)
		}
		if err == nil {
			dumps++
		}
		time.Sleep(pause)
	}
	h.t.Logf("%d dumps in %.1f s", dumps, time.Since(began).Seconds())
	if dumps == 0 {
		h.t.Error("no dump has succeeded")
	}
}

// cpythonModules names the parts of CPython's test suite that deal with what a dump or the hook could upset. Unless
// -whole is given, only the tests run that have one of the listed texts in their name.
var cpythonModules = map[string][]string{
	"test_os": {"TestSendfile", "FDInheritance", "URandom", "ForkTests", "FileTests"},
	"test_io": {"CSignalsTest.test_interrupted_write_unbuffered", ".CIOTest."},
	"test_signal": {
		"PendingSignalsTests.test_pthread_sigmask", "WakeupSignalTests.test_signum", "RaiseSignalTest",
	},
	"test_socket": {
		"SendmsgTCPTest", "RecvmsgSCMRightsStreamTest", "SendfileUsingSendfileTest.testRegularFile",
	},
	"test_subprocess": {
		"POSIXProcessTestCase.test_close_fds", "POSIXProcessTestCase.test_restore_signals",
	},
	"test_threading": {
		"ThreadTests.test_main_thread", "ThreadTests.test_various_ops", "ThreadJoinOnShutdown.test_2",
	},
	"test_multiprocessing_fork":       {"WithProcessesTestConnection", "WithProcessesTestQueue.test_fork"},
	"test_multiprocessing_spawn":      nil,
	"test_multiprocessing_forkserver": nil,
}

// cpythonOutcomes runs the wanted tests of one of CPython's modules in a private network namespace, and returns the
// outcome of each test. The name keeps the files of this run apart from those of other runs.
func (h *home) cpythonOutcomes(name string, supervised bool, module string, wanted []string) map[string]string {
	command := append([]string{"/usr/bin/python3", "cpython_tests.py", name + ".json", module}, wanted...)
	if supervised {
		command = splitArgs("stepwatch --dir "+name, command...)
	}
	isolate := fmt.Sprintf(`ip link set lo up && exec setpriv --reuid %d --regid %[1]d --clear-groups "$@"`, nobody)
	j := h.command(append([]string{"unshare", "--net", "sh", "-c", isolate, "sh"}, command...)...)
	j.SysProcAttr.Credential = nil
	j.start()
	if supervised {
		h.dumpUntilEnd(j, name)
	} else {
		<-j.done
	}
	j.wantExit(0)
	var outcomes map[string]string
	must(h.t, json.Unmarshal([]byte(h.read(name+".json")), &outcomes))
	return outcomes
}

// differingCPythonTests runs the wanted tests of a module with and without stepwatch, and lists the tests whose
// outcomes differ.
func (h *home) differingCPythonTests(round int, module string, wanted []string) (differing []string) {
	bare := h.cpythonOutcomes(fmt.Sprint("bare", round), false, module, wanted)
	supervised := h.cpythonOutcomes(fmt.Sprint("supervised", round), true, module, wanted)
	totals := map[string]int{}
	for test, outcome := range bare {
		totals[outcome]++
		if supervised[test] != outcome {
			differing = append(differing, test)
			h.t.Logf("%s has %s without stepwatch, and %s with it", test, outcome, supervised[test])
		}
	}
	h.t.Logf("round %d: %v, and %d differ", round, totals, len(differing))
	if round == 1 && totals["passed"] == 0 {
		h.t.Fatalf("no test has passed: %v", slices.Collect(maps.Keys(bare)))
	}
	return differing
}

func TestSameResultsFromCPythonsTests(t *testing.T) {
	t.Parallel()
	for module, wanted := range cpythonModules {
		if *whole {
			wanted = nil
		} else if wanted == nil {
			continue
		}
		t.Run(module, func(t *testing.T) {
			h := slowTest(t).prependPath("/usr/sbin")
			needRoot(t)
			hasSuite := exec.Command("/usr/bin/python3", "-c", "import test.test_os").Run() == nil
			need(t, hasSuite, "the test suite of Debian's Python; see scripts/tools.sh")
			h.copyHarmProgram("cpython_tests.py")
			// Some of these tests depend on timing, with or without stepwatch. So a test whose outcomes differ runs
			// again, and counts only if they differ in every round.
			const rounds = 3
			for round := 1; round <= rounds; round++ {
				wanted = h.differingCPythonTests(round, module, wanted)
				if len(wanted) == 0 {
					return
				}
			}
			t.Fatalf("these differ in every round: %v", wanted)
		})
	}
}

func TestSameResultsFromPyTorch(t *testing.T) {
	t.Parallel()
	strategies := []string{"fsdp"}
	steps := "40"
	if *whole {
		strategies = append(strategies, "ddp")
		steps = "3000"
	}
	for _, strategy := range strategies {
		t.Run(strategy, func(t *testing.T) {
			h := slowTest(t).withFullExit()
			program := h.copyHarmProgram("training.py")
			results := func(j *job) string {
				lines := slices.Sorted(strings.Lines(j.wantExit(0).stdout.String()))
				return strings.Join(lines, "")
			}
			bare := results(h.command(torchrun(2, program, strategy, steps, "bare")...).start())
			matches(t, bare, `rank 0: \S+ \w{16}\nrank 1: `)
			j := h.start(splitArgs("--dir run", torchrun(2, program, strategy, steps, "supervised")...)...)
			h.dumpUntilEnd(j, "run")
			equal(t, "the results", results(j), bare)
			equal(t, "the last step", h.lastSteps(), "["+steps+"]")
		})
	}
}
