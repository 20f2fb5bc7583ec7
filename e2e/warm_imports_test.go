package e2e

import (
	"strings"
	"testing"
)

// importCase is a library, and a script that imports it as "library" and then prints what matters.
type importCase struct {
	name, library string
	// before runs before the import, and after runs after it.
	before, after string
	// edit replaces before for the second attempt.
	edit string
	// wantNote matches the reason why the library is not preloaded. It is empty if the library must be preloaded.
	wantNote string
}

var importCases = []importCase{
	{
		name:    "a variable that the script sets",
		library: `VALUE = os.environ.get("MODE")`,
		before:  `os.environ["MODE"] = "fast"`,
	},
	{
		name:     "a variable that the script sets anew in each attempt",
		library:  `VALUE = os.environ.get("MODE")`,
		before:   `os.environ["MODE"] = "fast"`,
		edit:     `os.environ["MODE"] = "slow"`,
		wantNote: `given up, because the variable MODE has changed since library was preloaded`,
	},
	{
		name:     "a variable with a prefix that the library seeks",
		library:  `VALUE = [item for item in os.environ.items() if item[0].startswith("LIB_")]`,
		edit:     `os.environ["LIB_MODE"] = "slow"`,
		wantNote: `given up, because the variable LIB_MODE`,
	},
	{
		name:     "a variable that native code reads",
		library:  `import ctypes; VALUE = ctypes.CDLL(os.path.dirname(__file__) + "/native.so").mode()`,
		edit:     `os.environ["NATIVE_MODE"] = "5"`,
		wantNote: `given up, because the variable NATIVE_MODE`,
	},
	{name: "the rank", library: `VALUE = os.getenv("RANK")`, wantNote: `reads RANK, which differs between ranks`},
	{name: "the whole environment", library: `VALUE = dict(os.environ)["RANK"]`, wantNote: `the whole environment`},
	{
		name:     "a patch of another library",
		library:  `import base; VALUE = base.get()`,
		before:   `import base; base.set_option(5)`,
		wantNote: `depends on base.options`,
	},
	{
		name:     "a patch of the standard library, after an edit",
		library:  `from math import floor; VALUE = floor(1.5)`,
		before:   `import math`,
		edit:     `import math; math.floor = str`,
		wantNote: `given up, because math.floor has changed`,
	},
	{
		name:     "a library that patches another",
		library:  `import base; base.get = lambda: "patched"; VALUE = 1`,
		before:   `import base; print(base.get())`,
		wantNote: `replaces base.get`,
	},
	{
		name:     "a file that the script writes",
		library:  `VALUE = open("settings").read()`,
		before:   `open("settings", "w").write("one")`,
		edit:     `open("settings", "w").write("three")`,
		wantNote: `given up, because \S+/settings has changed`,
	},
	{
		name:     "a thread",
		library:  `import threading; VALUE = threading.Thread(target=threading.Event().wait, daemon=True).start()`,
		after:    `import threading; print(threading.active_count())`,
		wantNote: `leaves the thread Thread-1`,
	},
	{
		name:     "CUDA",
		library:  `import ctypes; VALUE = ctypes.CDLL("libcuda.so.1").cuInit(0)`,
		wantNote: `calls CUDA`,
	},
	{name: "an open file", library: `VALUE = 1; file = open(__file__)`, wantNote: `keeps \S+/library.py open`},
	{
		name:     "a write to a file",
		library:  `VALUE = open("written", "a").write("x")`,
		after:    `print(os.path.getsize("written") == faults.attempt)`,
		wantNote: `writes to \S+/written`,
	},
	{
		name:    "a temporary folder",
		library: "import tempfile\nwith tempfile.TemporaryDirectory() as d: VALUE = open(d + '/a', 'w').write('x')",
	},
	{name: "a module of the user's", library: `import faults; VALUE = 1`, wantNote: `faults.py, which is not`},
	{name: "the pid", library: `VALUE = 1; pid = os.getpid()`, wantNote: `keeps the pid in pid`},
	{name: "the time", library: `import time; VALUE = 1; began = time.time()`, wantNote: `keeps the time in began`},
	{name: "a name with the pid", library: `VALUE = 1; name = f"job-{os.getpid()}"`, wantNote: `the pid in name`},
	{name: "a date", library: `import datetime; VALUE = 1; day = datetime.datetime.now()`, wantNote: `the time in day`},
	{name: "the rank as bytes", library: `VALUE = os.getenvb(b"RANK")`, wantNote: `reads RANK`},
	{
		name:     "the arguments",
		library:  `import argparse; VALUE = argparse.ArgumentParser().parse_known_args()[1]`,
		edit:     `import sys; sys.argv.append("--local-rank=1")`,
		wantNote: `given up, because sys.argv has changed`,
	},
	{
		name:     "a check for a file",
		library:  `VALUE = os.path.exists("checkpoint")`,
		edit:     `open("checkpoint", "w").close()`,
		wantNote: `given up, because \S+/checkpoint has changed`,
	},
	{name: "a new folder", library: `VALUE = os.makedirs("scratch", exist_ok=True)`, after: `os.rmdir("scratch")`},
	{
		name:     "a replaced file",
		library:  `import tempfile; fd, name = tempfile.mkstemp(); os.close(fd); VALUE = os.replace(name, "state")`,
		wantNote: `replaces \S+/state`,
	},
	{
		name:     "a temporary folder that stays",
		library:  `import tempfile; VALUE = 1; folder = tempfile.TemporaryDirectory()`,
		wantNote: `keeps a temporary file`,
	},
	{
		name:    "a handler for forks",
		library: `VALUE = []; os.register_at_fork(after_in_child=lambda: VALUE.append("forked"))`,
	},
	{
		name:     "a signal handler that calls the script's",
		library:  `import signal; VALUE = signal.signal(signal.SIGUSR1, repr)`,
		before:   `import signal; signal.signal(signal.SIGUSR1, print)`,
		wantNote: `depends on the signal handlers`,
	},
	{
		name:     "an exception hook that calls the script's",
		library:  `import sys; VALUE = getattr(sys, "excepthook"); setattr(sys, "excepthook", repr)`,
		before:   `import sys; sys.excepthook = print`,
		wantNote: `depends on sys.excepthook`,
	},
	{name: "a date as text", library: `import time; VALUE = 1; log = time.strftime("%F.log")`, wantNote: `time in log`},
	{
		name:     "a seed from the pid",
		library:  `import random; VALUE = 1; generator = random.Random(os.getpid())`,
		wantNote: `seeds a generator from the pid`,
	},
	{
		name:     "a lock between processes",
		library:  `import multiprocessing; VALUE = 1; lock = multiprocessing.Lock()`,
		wantNote: `in shared memory`,
	},
	{
		name:    "a package that imports the submodule which was asked for",
		library: `import package.module; VALUE = package.sibling.__name__`,
	},
	{
		name:    "streams and a print that the script has replaced",
		library: `import sys; VALUE = 1; False and print(file=sys.stderr)`,
		before:  `import builtins, sys; sys.stderr = sys.stdout; builtins.print = lambda *a, p=print: p(0, *a)`,
	},
	{
		name:     "a stream that the script has replaced, as a default",
		library:  "import sys\ndef write(file=sys.stderr): return file is sys.stdout\nVALUE = write()",
		before:   `import sys; sys.stderr = sys.stdout`,
		wantNote: `depends on sys.stderr`,
	},
	{
		name:     "a stub in sys.modules",
		library:  `import base; VALUE = type(base).__name__`,
		before:   `import sys; sys.modules["base"] = 5`,
		wantNote: `base is not preloaded.* a stub in sys.modules`,
	},
	{
		name:     "a stub in sys.modules, after an edit",
		library:  `import base; VALUE = type(base).__name__`,
		edit:     `import sys; sys.modules["base"] = 5`,
		wantNote: `has put its own base into sys.modules`,
	},
	{name: "random bytes", library: `VALUE = len(os.urandom(4))`, wantNote: `draws random bytes`},
	{
		name:     "the script's seed",
		library:  `import random; VALUE = random.random()`,
		before:   `import random; random.seed(1)`,
		after:    `print(random.random())`,
		wantNote: `draws from it`,
	},
	{
		name: "what the import sets, prints and warns of",
		library: `import logging, signal, sys, warnings
VALUE = os.environ["SET"] = "by the library"
signal.signal(signal.SIGTERM, print)
logging.getLogger("library").setLevel(10)
print("hello")
warnings.warn("shown")
warnings.warn("filtered")
warnings.filterwarnings("ignore", "later")
sys.path.append("/added")`,
		before: `import logging, signal, sys, warnings
sys.stderr = sys.stdout
print(os.environ.get("SET"), signal.getsignal(signal.SIGTERM), "/added" in sys.path)
os.environ["SET"] = "by the script"
signal.signal(signal.SIGTERM, signal.SIG_IGN)
logging.getLogger("library").setLevel(40)
warnings.filterwarnings("ignore", "filtered")`,
		after: `warnings.warn("later")
print(os.environ["SET"], signal.getsignal(signal.SIGTERM), logging.getLogger("library").level, sys.path[-1])`,
	},
}

func (c importCase) script(before string) string {
	return "import os, faults\n" + before + `
import library
print("value", library.VALUE)
` + c.after + `
import other, stepwatch, sys
sys.stdout.flush()
open(f"preloaded-{faults.attempt}", "w").write(f"{library.importer() != os.getpid()} {other.importer() != os.getpid()}")
stepwatch.beat()
if faults.attempt == 1:
    faults.crash_when_told()
`
}

// Whatever an import reads or does, the attempt that follows a restart prints what a cold start prints.
func TestPreloadedImports(t *testing.T) {
	t.Parallel()
	const importer = "import os\ndef importer(pid=os.getpid()): return pid\n"
	for _, c := range importCases {
		t.Run(c.name, func(t *testing.T) {
			h := slowTest(t).withWarmRestarts().withEnv("RANK=0")
			h.install("library", importer+c.library)
			h.install("other", importer)
			h.install("package/__init__", "from . import module")
			h.install("package/module", "from . import sibling")
			h.install("package/sibling", "")
			h.install("base", "options = {}\ndef set_option(value): options['a'] = value\ndef get(): return options")
			if strings.Contains(c.library, "native.so") {
				h.compile("gcc", "site-packages/native.so", "-shared", "-fPIC", h.write("native.c", `
					#include <stdlib.h>
					static int value;
					__attribute__((constructor)) static void start(void) { value = atoi(getenv("NATIVE_MODE") ?: "0"); }
					int mode(void) { return value; }`))
			}
			if strings.Contains(c.library, "libcuda") {
				h.withFakeDriver("")
			}
			h.write("train.py", c.script(c.before))
			j := h.start(splitArgs(warmFlags, "python", "train.py")...)
			h.awaitStandby(1)
			want := j.stdout.String()
			if c.edit != "" {
				h.write("train.py", c.script(c.edit))
			}
			h.write("crash-1", "")
			got := strings.TrimPrefix(j.wantExit(0).stdout.String(), want)

			if c.edit != "" {
				matches(t, h.wantStarts("cold warm cold"), c.wantNote)
				equal(t, "the number of values after the edit", strings.Count(got, "value"), 1)
				equal(t, "whether the edit has been ignored", got == want, false)
				return
			}
			equal(t, "the output of the warm attempt", got, want)
			matches(t, h.wantStarts("cold warm"), c.wantNote)
			wantPreloaded := map[bool]string{true: "True True", false: "False True"}[c.wantNote == ""]
			equal(t, "whether this library and another were preloaded", h.read("preloaded-2"), wantPreloaded)
		})
	}
}
