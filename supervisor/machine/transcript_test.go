package machine

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes"
	"stepwatch/restart"
)

var update = flag.Bool("update", false, "rewrite the transcripts with what the machine does")

// A transcript has a command on each plain line, and below it, indented, the effects that must follow.
// "new" starts a run, and "looks" says how all later looks are answered. Kills and probes are answered
// at once, unless "manual" is given to "new". With "blind", looks are never answered.
func TestTranscripts(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.txt")
	if len(files) == 0 {
		t.Fatal("no transcripts")
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			want, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			p := &player{t: t}
			for line := range strings.Lines(string(want)) {
				if !strings.HasPrefix(line, " ") {
					p.out.WriteString(line)
					p.play(strings.Fields(line))
				}
			}
			if *update {
				_ = os.WriteFile(file, []byte(p.out.String()), 0o644)
			} else if p.out.String() != string(want) {
				t.Errorf("the transcript differs; run with -update and read the diff. Got:\n%s", p.out.String())
			}
		})
	}
}

type player struct {
	t   *testing.T
	out strings.Builder

	machine                  *Machine
	now                      time.Duration
	attempt                  ForAttempt
	look                     Looked
	manual, showLooks, blind bool
	checked                  Checked
	refusal                  string
}

type options map[string]string

func (o options) has(key string) bool {
	_, set := o[key]
	return set
}

func (o options) number(key string, fallback int) int {
	if n, err := strconv.Atoi(o[key]); err == nil {
		return n
	}
	return fallback
}

func (o options) duration(key string, fallback time.Duration) time.Duration {
	if d, err := time.ParseDuration(o[key]); err == nil {
		return d
	}
	return fallback
}

func (o options) assessment() diagnose.Assessment {
	return diagnose.Diagnosis{
		Cause:         diagnose.Cause(o["cause"]),
		Proof:         o["proof"],
		NoRetryReason: o["hopeless"],
		Device:        o["device"],
		Transient:     o.has("transient"),
	}.Assess()
}

var progressKinds = map[string]ProgressKind{
	"step":     ProgressStep,
	"bar":      ProgressBar,
	"activity": ProgressCounter,
	"output":   ProgressOutput,
	"relaunch": ProgressRelaunch,
}

// resumedAtStep1 makes the step numbers of all attempts comparable.
var resumedAtStep1 = restart.ResumeEvidence{Origin: new(int64(1))}

func (p *player) play(words []string) {
	if len(words) == 0 || words[0] == "#" {
		return
	}
	o := options{}
	for _, word := range words {
		key, value, _ := strings.Cut(word, "=")
		o[key] = value
	}
	if len(words) > 1 {
		o[""] = words[1]
	}
	attempt := ForAttempt{o.number("attempt", p.attempt.Attempt)}
	switch words[0] {
	case "new":
		p.begin(o)
	case "wait":
		p.wait(o.duration("", 0))
	case "suspend":
		p.now += o.duration("", 0)
	case "step", "bar", "activity", "output", "relaunch":
		for i := range o.number("times", 1) {
			p.wait(o.duration("every", 0))
			p.handle(Progressed{
				ForAttempt:  attempt,
				Kind:        progressKinds[words[0]],
				Rank:        o.number("rank", launcher.NoRank),
				Step:        int64(o.number("", 0) + i),
				OnlyPrinted: o.has("printed"),
			})
		}
	case "phase":
		var timeout *time.Duration
		if o[""] != "ends" {
			timeout = new(o.duration("", 0))
		}
		p.handle(Progressed{ForAttempt: attempt, Kind: ProgressCounter, Rank: launcher.NoRank})
		p.handle(PhaseChanged{attempt, timeout})
	case "looks":
		p.look = Looked{Assessment: o.assessment(), IdleRanks: []int{o.number("idle", -1)}}
		p.look.GPUBusyInSameCall = o.has("in-one-call")
		p.look.Activity = map[string]diagnose.Activity{
			"idle":      diagnose.Idle,
			"working":   diagnose.Working,
			"suspended": diagnose.Suspended,
			"held-up":   diagnose.WaitingForUser,
			"failed":    diagnose.ActivityUnknown,
		}[o[""]]
	default:
		p.event(words[0], attempt, o)
	}
}

func (p *player) event(name string, attempt ForAttempt, o options) {
	var halfWritten []restart.HalfWritten
	if o.has("half-written") {
		halfWritten = []restart.HalfWritten{{Path: "/out/checkpoint-5"}}
	}
	event, known := map[string]Event{
		"exit":          Exited{attempt, o.number("", 0)},
		"sensing-fails": SensingFailed{attempt},
		"probed":        Probed{attempt, probes.Fault{Message: o["fault"]}},
		"fault":         Faulted{ForAttempt: attempt},
		"cannot-launch": LaunchFailed{ForAttempt: attempt, Code: o.number("", 0)},
		"cancel":        Cancelled{Signal: o.number("", 0)},
		"notify":        Notified{},
		"request":       RestartRequested{attempt},
		"saving":        SavingChanged{attempt, o.has("begins")},
		"limit-near":    TimeLimitNear{CanRequeue: o.has("requeue")},
		"saved":         SaveRequestEnded{attempt, o.has("signalled"), o.has("checkpoint")},
		"time-is-up":    TimeIsUp{},
		"sees": VisibilityChanged{attempt, diagnose.Visibility{
			HasFramework:     o.has("training"),
			StepsUnknown:     o.has("steps-unknown"),
			InTrainingLoop:   o.has("in-loop"),
			ExternalLauncher: o["detached"],
		}},
		"empty": ProcessesGone{
			ForAttempt:       attempt,
			Survivors:        o.number("survivors", 0),
			EndedFromOutside: o.has("ended"),
			Assessment:       o.assessment(),
			RevisesStall:     o.has("revises"),
			FailureHidden:    o.has("hidden"),
			HalfWritten:      halfWritten,
			StartedWarm:      o.has("warm"),
			Resume:           resumedAtStep1,
		},
	}[name]
	if !known {
		p.t.Fatalf("unknown command %q", name)
	}
	p.handle(event)
}

func (p *player) begin(o options) {
	config := Config{
		Timeout:         o.duration("timeout", 5*time.Minute),
		RaiseTimeout:    !o.has("timeout"),
		StartupTimeout:  o.duration("startup", 30*time.Minute),
		LearnStartup:    !o.has("startup"),
		BusyTimeout:     o.duration("busy", 2*time.Hour),
		LeftoverTimeout: 5 * time.Second,
		PerRank:         o.has("per-rank"),
		Observe:         o.has("observe"),
		Policy:          restart.Policy{MaxRestarts: o.number("restarts", 3)},
	}
	if o.has("backoff") {
		config.Policy.Backoff = new(o.duration("backoff", 0))
	}
	p.machine = New(config)
	p.now = 0
	p.look = Looked{Activity: diagnose.Idle}
	p.manual = o.has("manual")
	p.showLooks = o.has("show-looks")
	p.blind = o.has("blind")
	p.checked = Checked{Fault: probes.Fault{Message: o["fault"]}, Avoided: o.has("avoided")}
	p.refusal = o["refusal"]
	p.handle(Ticked{})
}

func (p *player) wait(d time.Duration) {
	for end := p.now + d; p.now < end; {
		p.now += 100 * time.Millisecond
		p.handle(Ticked{})
	}
}

// reload replaces the machine by one that is restored from its state as JSON. So each transcript also shows that
// a stored state holds all that the machine needs.
func (p *player) reload() {
	data, err := json.Marshal(p.machine.State())
	var state State
	if err != nil || json.Unmarshal(data, &state) != nil {
		p.t.Fatalf("cannot store and load the state %s: %v", data, err)
	}
	p.machine = Restore(p.machine.config, state)
}

func (p *player) handle(event Event) {
	if _, isTick := event.(Ticked); !isTick {
		p.reload()
	}
	var answers []Event
	for _, effect := range p.machine.Handle(p.now, event) {
		if _, isLook := effect.(Look); effect != (Check{}) && (!isLook || p.showLooks) {
			fmt.Fprintf(&p.out, "    %v %s\n", p.now, describe(effect))
		}
		switch e := effect.(type) {
		case Check:
			answers = append(answers, p.checked)
		case ReserveCordon:
			answers = append(answers, CordonReserved{Refusal: p.refusal})
		case Launch:
			p.attempt = ForAttempt(e)
		case Look:
			look := p.look
			look.ForAttempt = p.attempt
			if e.Fresh && (look.Activity == diagnose.Idle || look.Activity == diagnose.Working) {
				look.Activity = diagnose.ActivityUnknown
			}
			if !p.blind {
				answers = append(answers, look)
			}
		case Kill, KillForRequeue, Release:
			if !p.manual {
				answers = append(answers, ProcessesGone{ForAttempt: p.attempt, Resume: resumedAtStep1})
			}
		case Probe:
			if !p.manual {
				answers = append(answers, Probed{ForAttempt: p.attempt})
			}
		}
	}
	for _, answer := range answers {
		p.handle(answer)
	}
}

func describeDetection(d Detection) string {
	text := fmt.Sprintf("%s, quiet for %v", d.Trigger, d.Quiet)
	if d.Stepped {
		text += fmt.Sprintf(" after step %d", d.Step)
	}
	if d.SilentRanks != nil {
		text += fmt.Sprint(", ranks ", d.SilentRanks)
	}
	return text
}

func describe(effect Effect) string {
	switch e := effect.(type) {
	case Warn:
		return fmt.Sprintf("Warn: %s, %v left", describeDetection(e.Detection), e.Left)
	case WarnBusy:
		return fmt.Sprintf("WarnBusy: %s, batches go by: %v, %v left",
			describeDetection(e.Detection), e.BatchesGoBy, e.Left)
	case Probe:
		return "Probe"
	case EndAllocation:
		return "EndAllocation: " + cmp.Or(e.Decision.NoRequeueReason, "requeue")
	case SetAside:
		return "SetAside " + e.Checkpoints[0].Path
	case OpenIncident:
		return "OpenIncident: " + describeDetection(e.Detection)
	case CloseIncident:
		return fmt.Sprintf("CloseIncident %s: %s (%s)", e.Detection.Trigger, e.Decision.Action, e.Decision.Reason)
	}
	return strings.TrimSuffix(strings.TrimPrefix(fmt.Sprintf("%T%+v", effect, effect), "machine."), "{}")
}
