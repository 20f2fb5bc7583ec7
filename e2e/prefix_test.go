package e2e

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
)

// sameAsBare runs a script twice, with $P empty and with "stepwatch" in it, and compares all that shows.
func sameAsBare(t *testing.T, code int, script string) string {
	t.Helper()
	h := quickTest(t)
	bare := h.shell(code, script)
	watched := h.withEnv("P=stepwatch").shell(code, script)
	equal(t, "stdout", watched.stdout.String(), bare.stdout.String())
	equal(t, "stderr", watched.stderr.String(), bare.stderr.String())
	return bare.stdout.String()
}

func TestBehavesAsWithoutUs(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name   string
		code   int
		script string
		shows  string
	}{
		{"arguments", 0, `$P printf '[%s]' '' 'a b' --help -- --timeout a,b $'\xff\n' --generate-bash-completion`, `^\[\]\[a b\]\[--help\]`},
		{"exit code", 42, `$P sh -c 'exit 42'`, `^$`},
		{"stdin", 0, `printf 'a\nb\n' | { $P sh -c 'read x; echo got $x'; cat; }`, `^got a\nb\n$`},
		{"no final newline", 0, `$P sh -c 'printf out; printf err >&2'`, `^out$`},
		{"order in one file", 0, `$P sh -c 'for i in $(seq 300); do echo o$i; echo e$i >&2; done' 2>&1`, `o299\ne299\no300\ne300\n$`},
		{"descriptors", 0, `$P sh -c 'for n in 3 4 9; do echo $n >&$n; done; exec ls /proc/self/fd' 3>&1 4>&1 9>&1`, `^3\n4\n9\n0\n`},
		{"high descriptors", 0, `$P bash -c 'for n in {5..16}; do echo $n >&$n; done' 5>&1 6>&1 7>&1 8>&1 9>&1 10>&1 11>&1 12>&1 13>&1 14>&1 15>&1 16>&1`, `15\n16\n$`},
		{"limits and umask", 0, `ulimit -Sn 500; umask 027; $P sh -c 'ulimit -Sn; umask'`, `^500\n0027\n$`},
		{"default signals", 0, `$P grep '^Sig[IB]' /proc/self/status`, `SigBlk:\s0+\n`},
		{"ignored signals", 0, `trap '' HUP QUIT USR1 PIPE; $P grep '^Sig[IB]' /proc/self/status`, `SigIgn:\s\w+1205\n`}, // glibc keeps two high ones to itself
		{"blocked signals", 0, `env --block-signal=TERM,CHLD,USR1,40 $P grep ^SigBlk /proc/self/status`, `SigBlk:\s0+8000014200\n`},
		{"ignored real-time signal", 0, `env --ignore-signal=40 $P grep ^SigIgn /proc/self/status`, `SigIgn:\s0+8\w{9}\n`},
		{"alarm", 0, `python -c 'import os, signal, sys; signal.alarm(3); os.execvp(sys.argv[1], sys.argv[1:])' $P sh -c 'trap "echo rang; exit 0" ALRM; while :; do sleep 0.1; done'`, `^rang\n$`},
		{"process group", 0, `[ "$($P cut -d' ' -f5 /proc/self/stat)" = $$ ] && echo same`, `same`},
		{"script without #!", 0, `echo 'echo plain "$@"' >s; chmod +x s; $P ./s x; PATH=:$PATH $P s y`, `^plain x\nplain y\n$`},
		{"closed reader", 0, `$P yes | head -1; echo ${PIPESTATUS[0]}`, `^y\n141\n$`},
		{"environment", 0, `$P env | grep -v 'STEPWATCH_\|^PYTHONPATH=\|^NCCL_RAS_ADDR=\|^_=\|^P=' | sort`, `HOME=`},
		{"tee outlives us", 0, `$P echo hello > >(cat; echo spared); wait $!`, `^hello\nspared\n$`},
	} {
		t.Run(c.name, func(t *testing.T) { matches(t, sameAsBare(t, c.code, c.script), c.shows) })
	}
}

func TestBinaryOutputIsUnchanged(t *testing.T) {
	h := quickTest(t)
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	j := h.command("stepwatch", "cat")
	j.Stdin = bytes.NewReader(data)
	if j.start().wantExit(0).stdout.String() != string(data) {
		t.Error("the output differs from the input")
	}
	j.stdout.data.Reset()
}

func TestWordsAfterTheFlagsBelongToTheJob(t *testing.T) {
	h := quickTest(t)
	h.prependPath(h.dir)
	for _, name := range []string{"status", "report", "help", "run", "--help"} {
		h.write(name, "#!/bin/sh\necho mine \"$@\"")
		equal(t, name, h.run(0, "--", name, "-h").stdout.String(), "mine -h\n")
		if name != "--help" {
			equal(t, name, h.run(0, "--timeout", "9", name).stdout.String(), "mine\n")
			equal(t, name, h.run(0, "run", name).stdout.String(), "mine\n")
		}
	}
}

func TestExitCodes(t *testing.T) {
	h := quickTest(t)
	must(t, os.WriteFile(h.path("data"), nil, 0o644))
	matches(t, h.run(127, "no-such-program").stderr.String(), `^stepwatch: cannot run "no-such-program": command not found\n$`)
	matches(t, h.run(126, "./data").stderr.String(), `^stepwatch: cannot run "./data": permission denied\n$`)
	h.run(126, h.dir)
	h.run(128+9, "sh", "-c", "kill -KILL $$")
}

func TestBadInputStartsNothing(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"stepwatch":                                           `no command to run`,
		"stepwatch --timeout 5":                               `no command to run`,
		"stepwatch --timeout":                                 `--timeout needs a value`,
		"stepwatch --tiemout 5 touch ran":                     `unknown flag --tiemout`,
		"stepwatch --timeout soon touch ran":                  `"soon" for --timeout: use a duration such as 90`,
		"stepwatch --kill-after -1 touch ran":                 `"-1" for --kill-after`,
		"stepwatch --max-restarts 1.5 touch ran":              `"1.5" for --max-restarts`,
		"stepwatch --progress-regex '(' touch ran":            `--progress-regex: .*missing closing \)`,
		"stepwatch --progress-regex $'(\\n' touch ran":        `--progress-regex`,
		"stepwatch --no-capture --progress-regex x touch ran": `no output to match`,
		"stepwatch --progress-file '[' touch ran":             `--progress-file`,
		"STEPWATCH_BUSY_TIMEOUT=long stepwatch touch ran":     `"long" for STEPWATCH_BUSY_TIMEOUT`,
		"STEPWATCH_OBSERVE=perhaps stepwatch touch ran":       `STEPWATCH_OBSERVE`,
		"stepwatch beat --step one":                           `"one" for --step`,
		"stepwatch report":                                    `cannot find a run`,
		"stepwatch report nowhere":                            `cannot read the run`,
		"stepwatch report a b":                                `unexpected argument "b"`,
		"stepwatch probe --probe-timeout x":                   `--probe-timeout`,
		"stepwatch dump --pid 4194305":                        `cannot find process 4194305`,
		"stepwatch dump --pid me":                             `"me" for --pid`,
		"stepwatch analyze":                                   `no file`,
		"stepwatch analyze nothing":                           `cannot read nothing: no such file`,
		"echo it hangs | stepwatch analyze -":                 `cannot find a stack in -: expected .*gdb.*py-spy.*faulthandler`,
		"truncate -s 1G big; stepwatch analyze big":           `larger than 32 MiB`,
		"stepwatch analyze /dev/zero":                         `larger than 32 MiB`,
	} {
		t.Run(line, func(t *testing.T) {
			h := quickTest(t)
			j := h.shell(125, line)
			matches(t, j.stderr.String(), `^stepwatch: [^\n]*\n$`, want)
			equal(t, "stdout", j.stdout.String(), "")
			if _, err := os.Stat(h.path("ran")); err == nil {
				t.Error("the job was started")
			}
		})
	}
}

func TestVariablesSetFlags(t *testing.T) {
	h := quickTest(t).withEnv("STEPWATCH_MAX_RESTARTS=1", "STEPWATCH_TIMEOUT=", "STEPWATCH_NO_CAPTURE=1")
	script := `stepwatch beat; echo $STEPWATCH_ATTEMPT; exit 3`
	equal(t, "the attempts", h.run(3, "sh", "-c", script).stdout.String(), "1\n2\n")
	equal(t, "the attempts", h.run(3, "--max-restarts", "0", "sh", "-c", script).stdout.String(), "1\n")
	matches(t, h.shell(0, `stepwatch readlink /proc/self/fd/1 >out; cat out`).stdout.String(), `/out\n$`)
}

func TestClosedStderrDoesNotKillUs(t *testing.T) {
	h := quickTest(t)
	reader, writer, err := os.Pipe()
	must(t, err)
	reader.Close()
	defer writer.Close()
	j := h.command(splitArgs("stepwatch "+shortTimeoutFlags, "sh", "-c", `stepwatch beat; [ $STEPWATCH_ATTEMPT = 2 ] || sleep 600`)...)
	j.Stderr = writer
	j.start().wantExit(0)
	h.wantRunSummary("2 attempts; rank-stuck [0] restart")
}

func TestFullOutputDiskCostsOnlyTheOutput(t *testing.T) {
	j := quickTest(t).shell(0, `stepwatch sh -c 'seq 100000; touch finished' >/dev/full; ls finished`)
	matches(t, j.stderr.String(), `output could not be written: no space left`)
}

func TestFullOutputPipeIsWaitedFor(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"", "--no-capture"} {
		t.Run(flags, func(t *testing.T) {
			h := quickTest(t)
			reader, writer, err := os.Pipe()
			must(t, err)
			must(t, writer.Chmod(0o666))
			j := h.command(splitArgs("stepwatch --timeout 2 --startup-timeout 120 "+flags, "sh", "-c", "stepwatch beat; head -c 1000000 /dev/zero")...)
			j.Stdout = writer
			j.start()
			writer.Close()
			j.awaitOutput(`output-blocked: nobody reads the job's output`)
			sleepSeconds(6)
			n, err := io.Copy(io.Discard, reader)
			must(t, err)
			equal(t, "the number of bytes", n, 1000000)
			j.wantExit(0)
			h.wantRunSummary("1 attempts")
		})
	}
}

func TestOutputAfterTERMAwaitsItsReader(t *testing.T) {
	h := quickTest(t)
	reader, writer, err := os.Pipe()
	must(t, err)
	defer reader.Close()
	// This is more than our reader's pipe holds, and less than that and the job's together.
	const lines = 20000
	j := h.command("stepwatch", "sh", "-c", fmt.Sprintf(`trap 'seq %d; exit 3' TERM; echo up >&2; while :; do sleep 0.05; done`, lines))
	j.Stdout = writer
	j.start()
	writer.Close()
	j.awaitOutput("up")
	j.signal(syscall.SIGTERM)
	j.wantExit(3)

	var want strings.Builder
	for line := 1; line <= lines; line++ {
		fmt.Fprintln(&want, line)
	}
	got, err := io.ReadAll(reader)
	must(t, err)
	if string(got) != want.String() {
		t.Errorf("the reader got %d bytes, which are not the %d that the job wrote", len(got), want.Len())
	}
}
