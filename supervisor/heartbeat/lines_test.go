package heartbeat

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"stepwatch/launcher"
)

func TestLines(t *testing.T) {
	const invalidLines = "step five\nstep 1e99\ncount x 1\nphase a NaN\nphase a -1\nrank -1\n"
	for _, test := range []struct {
		name        string
		text        string
		want        []Progress
		wantDropped int
	}{
		{"a step", "hello 1\nstep 5\n", []Progress{{9, Beats, 5}}, 0},
		{"options and CRLF", "hello 1 rank=2 unknown=x\r\nstep 0\r\n", []Progress{{2, Beats, 0}}, 0},
		{"steps without numbers", "hello 1\nstep\nstep\n", []Progress{{9, Beats, 2}}, 0},
		{"an optimizer step", "hello 1\nrank 3\ncount optimizer 7\n", []Progress{{3, Optimizer, 7}}, 0},
		{"both kinds of step", "hello 1\ncount optimizer 7\nstep 2\n", []Progress{{9, Beats, 2}}, 0},
		{"batches", "hello 1\ncount batches 7\n", []Progress{{9, Batches, 0}}, 0},
		{"a phase", "hello 1\nphase eval 1.5\n", []Progress{{9, Batches, 0}}, 0},
		{"unknown lines", "hello 1\nfuture verb\n\x00\xff\nstep 4\n", []Progress{{9, Beats, 4}}, 2},
		{"a huge line", "hello 1\n" + strings.Repeat("x", 1<<17) + "step 1\nstep 3\n", []Progress{{9, Beats, 3}}, 1},
		{"a long step line", "hello 1\nstep 1" + strings.Repeat(" ", maxLineSize) + "\n", nil, 1},
		{"a line without an end", "hello 1\nstep 5", nil, 0},
		{"invalid arguments", "hello 1\n" + invalidLines, nil, 6},
		{"another version", "hello 2\nstep 5\n", nil, 1},
		{"a late hello", "step 5\nhello 1\nstep 6\n", nil, 1},
	} {
		t.Run(test.name, func(t *testing.T) {
			f := newFixture(t)
			f.send(test.text)
			f.wantProgress(test.want...)
			wantEqual(t, "the dropped lines", f.server.Dropped(), test.wantDropped)
		})
	}
}

func TestOnlyAChangeIsProgress(t *testing.T) {
	f := newFixture(t)
	f.send("hello 1\nstep 5\n")
	f.wantProgress(Progress{9, Beats, 5})
	f.send("hello 1\nstep 5\nstep 5\n")
	f.wantProgress()
	f.send("hello 1\nstep 0\nstep 5\n") // The number is reset, and comes back to where it was.
	f.wantProgress(Progress{9, Beats, 5})
	f.send("hello 1\nstep\n")
	f.wantProgress(Progress{9, Beats, 6})
}

func TestPollReturnsTheBestProgressOfARank(t *testing.T) {
	f := newFixture(t)
	for _, line := range []string{"count batches 1", "count optimizer 8", "count optimizer 7", "count batches 2"} {
		f.send("hello 1\n" + line + "\n")
	}
	f.wantProgress(Progress{9, Optimizer, 8})
}

func TestPhases(t *testing.T) {
	f := newFixture(t)
	awaitPhase := func(want string) {
		t.Helper()
		f.await(fmt.Sprintf("the phase %q", want), func() bool {
			got := ""
			for _, client := range f.server.Clients() {
				got += client.Phase.line()
			}
			return got == want
		})
	}
	must(t, Beat(f.path, nil, Phase{"up load\x1b", new(90 * time.Second)}))
	awaitPhase("phase up_load 90")
	must(t, Beat(f.path, nil, Phase{}))
	awaitPhase("")

	conn := f.dial("hello 1\nphase eval\n")
	awaitPhase("phase eval")
	conn.Close()
	awaitPhase("")
}

func TestOvertakenBeatKeepsTheLaterPhase(t *testing.T) {
	f := newFixture(t)
	earlier := f.dial("")
	f.send("hello 1 once\nphase upload 0\n")
	_, _ = io.WriteString(earlier, "hello 1 once\nphase\nstep\n")
	hangUp(earlier)
	want := []Client{{Rank: environRank, Phase: Phase{"upload", new(time.Duration(0))}}}
	wantEqual(t, "the clients", f.server.Clients(), want)
}

func TestDescendantOfAClientOnlyInheritsItsRank(t *testing.T) {
	// Every connection comes from the test's process, which is made to look like its own ancestor.
	ancestors := make(chan []int, 3)
	f := newFixtureWith(t, func(int) Identity { return Identity{Environ: []string{"RANK=3"}, Ancestors: <-ancestors} })
	connect := func(hello string, itsAncestors ...int) Client {
		count := len(f.server.Clients())
		ancestors <- itsAncestors
		f.dial(hello)
		return f.awaitClients(count + 1)[count]
	}
	wantEqual(t, "whether the first client is a child", connect("hello 1\n").RankInherited, false)
	wantEqual(t, "whether its descendant is a child", connect("hello 1\n", os.Getpid()).RankInherited, true)
	withRank := connect("hello 1 rank=5\n", os.Getpid())
	wantEqual(t, "whether a client with a rank is a child", withRank.RankInherited, false)
}

func TestClosedClientsAreRememberedOnlyIfTheirProcessHasEnded(t *testing.T) {
	for text, want := range map[string]string{
		"hello 1 farewell\nbye\n":                   `true "bye" ""`,
		"hello 1 farewell\nerror KeyError: \x1b7\n": `true "error" "KeyError: 7"`,
		"hello 1 farewell\n":                        `true "" ""`,
		"hello 1 farewell once\nbye\n":              `true "bye" ""`,
		"hello 1 farewell once\n":                   "",
		"hello 1 farewell child\n":                  "",
		"hello 1\nbye\n":                            "",
	} {
		f := newFixture(t)
		f.send(text)
		f.server.Drain(t.Context())
		got := ""
		for _, client := range f.server.Clients() {
			got += fmt.Sprintf("%v %q %q", client.Closed, client.ExitReport, client.Error)
		}
		wantEqual(t, "the clients after "+text, got, want)
	}
}

func TestOnlyARecentExitTimeIsBelieved(t *testing.T) {
	readAt := time.Unix(1000, 0)
	for offset, wantOffset := range map[time.Duration]time.Duration{
		-time.Second:      -time.Second,
		-maxExitReportAge: 0,
		time.Second:       0,
	} {
		c := clientState{info: Client{EndedAt: readAt}}
		c.applyExitTime(fmt.Sprint(readAt.Add(offset).UnixNano()))
		wantEqual(t, fmt.Sprint("the exit time for ", offset), c.info.EndedAt.Sub(readAt), wantOffset)
	}
}

func TestHistory(t *testing.T) {
	type origins = map[Counter]int64
	for _, test := range []struct {
		text string
		want History
	}{
		{"hello 1\nstep 41\nstep 42\n", History{Origins: origins{Beats: 40}}},
		{"hello 1 farewell\nstep 41\n", History{Origins: origins{}}},
		{"hello 1\nstep\n", History{Origins: origins{}}},
		{"hello 1\norigin 7\norigin 0\norigin 3 optimizer\n", History{Origins: origins{Beats: 7, Optimizer: 3}}},
		{"hello 1\norigin x\norigin 3 batches\n", History{Origins: origins{}}},
		{"hello 1\nloaded file 20\nloaded file 10\n", History{Origins: origins{}, Loaded: true, NewestLoad: 20}},
		{"hello 1\norigin unknown\n", History{Origins: origins{}, OriginUnknown: true}},
		{"hello 1\nuncounted\nsubmitted\n", History{Origins: origins{}, StepsUncounted: true, SubmittedJobs: true}},
		{"hello 1\nloaded undated\n", History{Origins: origins{}, Loaded: true, LoadedUndated: true}},
		{"hello 1\nsaved early\nsaved file\n", History{Origins: origins{}, Saves: 2, SavedFile: true}},
		{
			"hello 1\nsaved late \"/a b\"\nsaved late\n",
			History{Origins: origins{}, Saves: 2, SavedLate: true, NewCheckpoint: "/a b"},
		},
		{"hello 1\nreturnn {\"epochs\": 3}\n", History{Origins: origins{}, RETURNN: `{"epochs": 3}`}},
	} {
		f := newFixture(t)
		f.send(test.text)
		wantEqual(t, "the history after "+test.text, f.server.History(), test.want)
	}
}

func TestRankComesFromTheInnermostLauncher(t *testing.T) {
	for environ, want := range map[string]int{
		"RANK=3 LOCAL_RANK=1 OMPI_COMM_WORLD_RANK=0 SLURM_PROCID=0": 3,
		"OMPI_COMM_WORLD_RANK=2 PMIX_RANK=2 SLURM_PROCID=0":         2,
		"PMI_RANK=4 SLURM_PROCID=0":                                 4,
		"PMIX_RANK=5":                                               5,
		"LOCAL_RANK=1 SLURM_PROCID=0":                               1,
		"RANK=-1 SLURM_PROCID=6":                                    6,
		"RANK=first":                                                launcher.NoRank,
		"":                                                          launcher.NoRank,
	} {
		f := newFixtureWith(t, func(int) Identity { return Identity{Environ: strings.Fields(environ)} })
		f.send("hello 1\nstep 1\n")
		wantEqual(t, "the progress with "+environ, f.server.Poll(), []Progress{{want, Beats, 1}})
	}
}
