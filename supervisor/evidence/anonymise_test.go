package evidence

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepwatch/probes/stacks"
)

// anonymised returns the anonymised file of one look at a process on the host.
func anonymised(t *testing.T, host string, process stacks.Process) *File {
	t.Helper()
	original := fileOf(lookAtProcesses(process))
	original.Host = host
	file, err := NewAnonymiser().Anonymise(original)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestAnonymisingMessages(t *testing.T) {
	const uuid = "GPU-8f2b1c3d-1111-2222-3333-444455556666"
	for _, c := range []struct{ message, want string }{
		{"/home/ada/asr/train.py", "/home/dir1/dir2/train.py"},
		{"/home/ada", "/home/dir1"},
		{"/home/ada.lovelace", "/home/dir1"},
		{"/work/ada.l has no /work/ada.l/x.bin", "/dir1/dir2 has no /dir1/dir2/x.bin"},
		{"ada/exp1 is not in /home/ada/asr", "dir1/dir2 is not in /home/dir1/dir3"},
		{"Input/output error in /home/ada/output/x.bin", "Input/output error in /home/dir1/dir2/x.bin"},
		{"/u/ada/lib/python3.12/site-packages/torch/nn/a.py", "/dir1/dir2/lib/python3.12/site-packages/torch/nn/a.py"},
		{"/usr/lib/x86_64-linux-gnu/libc.so.6", "/usr/lib/x86_64-linux-gnu/libc.so.6"},
		{"/usr/users/ada/a.py and /dev/shm/ada/a.bin", "/usr/dir1/dir2/a.py and /dev/shm/dir2/a.bin"},
		{"moves through /scratch/ada/a.tar, at 1/2", "moves through /dir1/dir2/a.tar, at 1/2"},
		{"I/O at 3.5it/s, or 0.5/1.0.", "I/O at 3.5it/s, or 0.5/1.0."},
		{"No such file: '/data/x.wav'", "No such file: '/dir1/x.wav'"},
		{"No such file: '/my data/ada b/x.wav'", "No such file: '/dir1/dir2/x.wav'"},
		{"see `/home/ada/x.txt`", "see `/home/dir1/x.txt`"},
		{"PATH=/usr/bin:/home/ada/bin", "PATH=/usr/bin:/home/dir1/bin"},
		{"/runs/lr=0.1,bs=4/12:00:00/ada/x.py", "/dir1/dir2/dir3/dir4/x.py"},
		{"file:///home/ada/x.bin s3://bucket/ada/x.bin", "file:///home/dir1/x.bin s3://dir2/dir1/x.bin"},
		{"../ada/x.bin ~/ada/x.bin ada/x.bin", "../dir1/x.bin ~/dir1/x.bin dir1/x.bin"},
		{"save_/home/ada/a.pt", "dir1/home/dir2/a.pt"},
		{"gpu-17: no answer from gpu-17.example.org.", "node01: no answer from node01."},
		{"GPU-17 wrote gpu-17_0.log", "node01 wrote node01_0.log"},
		{"gpu-170 has " + uuid, "gpu-170 has GPU-00000000-0000-0000-0000-000000000001"},
	} {
		file := anonymised(t, "gpu-17.example.org", stacks.Process{Problem: c.message})
		if got := file.Tables.Processes[0].Process.Problem; got != c.want || file.Host != "node01" {
			t.Errorf("%q on %s has become %q, want %q", c.message, file.Host, got, c.want)
		}
	}
}

func processAt(frame stacks.Frame) stacks.Process {
	return stacks.Process{Threads: []stacks.Thread{{Frames: []stacks.Frame{frame}}}}
}

func TestAnyFolderOfAFrameIsHiddenInMessagesToo(t *testing.T) {
	for _, folder := range []string{"My Drive", "copy (1)", "lr=0.1,bs=4", "12:00:00", "Übung 'zwei'"} {
		process := processAt(stacks.Frame{File: "/p/" + folder + "/ada/train.py"})
		process.Problem = "cannot open /p/" + folder + "/ada/data/x.bin: gone"
		file := anonymised(t, "gpu-17", process)
		if got := file.Tables.Frames[0].File; strings.Count(got, "/dir") != 3 || !strings.HasSuffix(got, "/train.py") {
			t.Errorf("the frame in %q has the file %q", folder, got)
		}
		whole, _ := json.Marshal(file.Tables)
		for _, private := range append(strings.Fields(folder), "ada", "data") {
			if strings.Contains(string(whole), private) {
				t.Errorf("%q is still in %s", private, whole)
			}
		}
	}
}

func TestAMountIsAFolderEvenWithADot(t *testing.T) {
	if got := NewAnonymiser().rewriteField("mount", "/mnt/acme.corp"); got != "/dir1/dir2" {
		t.Errorf("the mount has become %q", got)
	}
}

func TestAHostDoesNotRenameAFunctionOrItsFile(t *testing.T) {
	frame := stacks.Frame{Function: "train", File: "train.py"}
	if got := anonymised(t, "train", processAt(frame)).Tables.Frames[0]; got != frame {
		t.Errorf("the frame has become %+v", got)
	}
}

func TestManyHostsKeepTheirOrder(t *testing.T) {
	var names []string
	for number := range 120 {
		names = append(names, fmt.Sprintf("gpu%03d", number))
	}
	hosts := NewAnonymiser().hosts
	hosts.learn(names)
	renamed := strings.Fields(hosts.renameIn(strings.Join(names, " ")))
	if !slices.IsSorted(renamed) || renamed[119] != "node120" {
		t.Errorf("the hosts have become %v", renamed)
	}
}

func TestAnonymisingServers(t *testing.T) {
	a := NewAnonymiser()
	for _, c := range []struct{ key, text, want string }{
		{"peer", "10.1.2.3:443", "server1:443"},
		{"address", "10.1.2.3", "server1"},
		{"", "10.1.2.3", "server1"},
		{"last_failure", "HTTP 503 from llm.example.org:80", "HTTP 503 from server2:80"},
		{"peer", "127.0.0.1:8000", "127.0.0.1:8000"},
	} {
		if got := a.rewriteField(c.key, c.text); got != c.want {
			t.Errorf("%q has become %q, want %q", c.text, got, c.want)
		}
	}
}
