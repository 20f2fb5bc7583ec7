package launcher

import "testing"

func TestOnlySomeChildrenOfTheRayletAreWorkers(t *testing.T) {
	for name, want := range map[string]bool{
		"ray::IDLE":       true,
		"ray::Trainer.co": true,
		"python":          true,
		"ray::DashboardA": false,
		"ray::RuntimeEnv": false,
	} {
		if got := IsRayWorker(name, "raylet"); got != want {
			t.Errorf("%s is a worker: %v", name, got)
		}
	}
	if IsRayWorker("ray::IDLE", "ray::Trainer") {
		t.Error("the forked child of a worker is a worker")
	}
	for _, name := range []string{"ray", "raylet", "gcs_server"} {
		if !IsNeverARank(name) {
			t.Errorf("%s may be a rank", name)
		}
	}
}

func TestParseRayTaskError(t *testing.T) {
	for line, want := range map[string]RayWorker{
		"RayTaskError(KeyError): ray::Trainer.step() (pid=47, ip=192.0.2.7)": {Name: "Trainer.step", PID: 47},
		"RayTaskError: ray::load() (pid=99999999999999999999999)":            {Name: "load"},
		"RuntimeError: ray::core::CoreWorker has failed":                     {},
	} {
		if got := ParseRayTaskError(line); got != want {
			t.Errorf("%q names %+v", line, got)
		}
	}
}

func TestWithoutRayRepeatCount(t *testing.T) {
	for line, want := range map[string]string{
		"KeyError: 1 [repeated 2x across cluster]":                           "KeyError: 1",
		"KeyError: 1 [repeated 12x across cluster] (Ray deduplicates logs.)": "KeyError: 1",
		"KeyError: 1 [repeated key]":                                         "KeyError: 1 [repeated key]",
	} {
		if got := WithoutRayRepeatCount(line); got != want {
			t.Errorf("%q becomes %q", line, got)
		}
	}
}
