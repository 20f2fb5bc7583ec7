package cluster

import (
	"syscall"
	"testing"

	"stepwatch/internal/optional"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

func TestOriginOfAJobOnSeveralNodes(t *testing.T) {
	const source = node.StepSource(2)
	var unknown optional.Value[int64]
	step0 := optional.FromPointer(new(int64(0)))
	step40 := optional.FromPointer(new(int64(40)))

	fresh := node.ProgressReport{Source: source, Origin: step0}
	resumed := node.ProgressReport{Source: source, Origin: step40}
	unsure := node.ProgressReport{Source: source}
	unsureOfWeakerSource := node.ProgressReport{Source: source - 1}
	withoutSteps := node.ProgressReport{}

	cases := []struct {
		name  string
		nodes []node.ProgressReport
		want  optional.Value[int64]
	}{
		{"all nodes start afresh", []node.ProgressReport{fresh, fresh}, step0},
		{"only one node loads the checkpoint", []node.ProgressReport{fresh, resumed}, step40},
		{"a later node may have resumed", []node.ProgressReport{fresh, unsure}, unknown},
		{"an earlier node may have resumed", []node.ProgressReport{unsure, fresh}, unknown},
		{"a known resume outweighs a doubt", []node.ProgressReport{resumed, unsure}, step40},
		{"a weaker source raises no doubt", []node.ProgressReport{fresh, unsureOfWeakerSource}, step0},
		{"a node without steps raises no doubt", []node.ProgressReport{fresh, withoutSteps}, step0},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			var members []*member
			for _, progress := range c.nodes {
				members = append(members, &member{reports: nodeReports{status: node.Status{Progress: progress}}})
			}
			if got := optional.FromPointer(mergeOrigins(members, source)); got != c.want {
				t.Errorf("the origin is %+v, want %+v", got, c.want)
			}
		})
	}
}

func TestStepOfALostStatusIsMadeUpOnce(t *testing.T) {
	var reports nodeReports
	step := machine.Progressed{Kind: machine.ProgressStep, Step: 5}
	reports.add(node.Status{Sequence: 2, Steps: 1, EarlierStep: &step})
	reports.add(node.Status{Sequence: 3, Steps: 1, EarlierStep: &step})
	if len(reports.progress) != 1 || reports.progress[0] != step {
		t.Errorf("the progress is %+v", reports.progress)
	}
}

func TestOvertakenStatusAddsOnlyItsProgress(t *testing.T) {
	var reports nodeReports
	reports.add(node.Status{Sequence: 2, Exit: &node.ExitCode{Code: 3}})
	older := node.Status{Sequence: 1}
	older.Progress.Events = []machine.Progressed{{Kind: machine.ProgressOutput}}
	if reports.add(older) || reports.forMembership().ExitCode != 3 || len(reports.progress) != 1 {
		t.Errorf("the reports are %+v", reports)
	}
}

func TestStepNumbersComeFromTheStrongestSource(t *testing.T) {
	reportStep := func(source node.StepSource, step int64) *nodeReports {
		reports := &nodeReports{progress: []machine.Progressed{{Kind: machine.ProgressStep, Step: step}}}
		reports.status.Progress.Source = source
		return reports
	}
	attempt := &Attempt{number: 2}
	progress := attempt.appendProgress(nil, reportStep(2, 10))
	progress = attempt.appendProgress(progress, reportStep(1, 999))
	if len(progress) != 2 || progress[1].Step != 10 || progress[1].Attempt != 2 {
		t.Errorf("the progress is %+v", progress)
	}
}

func TestNoticeOfAPeerIsReturnedOnce(t *testing.T) {
	reports := nodeReports{status: node.Status{Notices: 1}}
	first := reports.takeSignal(0)
	second := reports.takeSignal(0)
	reports.status.CancelledBy = syscall.SIGTERM
	third := reports.takeSignal(syscall.SIGUSR1)
	if first != syscall.SIGUSR1 || second != 0 || third != syscall.SIGTERM {
		t.Errorf("the signals are %d, %d and %d", first, second, third)
	}
}
