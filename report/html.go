package report

import (
	_ "embed" // for the page
	"html/template"
	"io"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes"
	"stepwatch/probes/gpu"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

//go:embed page.html
var pageTemplate string

// These bound a page, whatever the job.
const (
	maxBranches  = 64
	maxFrames    = 200
	maxIncidents = 100
)

// branch is a stretch of calls that some ranks have in common, outermost first.
type branch struct {
	Frames   []stacks.Frame
	Ranks    string
	Culprit  bool // all its ranks are
	Leads    bool // to a culprit
	Children []branch
}

// limb is what is left of a group's stack below a branch.
type limb struct {
	ranks  []int
	frames []stacks.Frame
}

func treeOf(i record.Incident) []branch {
	var limbs []limb
	for _, g := range i.Groups[:min(len(i.Groups), maxBranches)] {
		frames := slices.DeleteFunc(slices.Clone(g.Frames), func(f stacks.Frame) bool { return f.Function == "" })
		if len(frames) > maxFrames {
			frames = slices.Replace(frames, maxFrames/2, len(frames)-maxFrames/2, stacks.Frame{Function: "..."})
		}
		slices.Reverse(frames)
		limbs = append(limbs, limb{g.Ranks, frames})
	}
	return grow(limbs, slices.Sorted(slices.Values(i.Culprits)))
}

func grow(limbs []limb, culprits []int) (branches []branch) {
	next := func(l limb) string {
		if len(l.frames) == 0 {
			return ""
		}
		return l.frames[0].String()
	}
	for len(limbs) > 0 {
		var together, rest []limb
		var ranks []int
		for _, l := range limbs {
			if next(l) == next(limbs[0]) {
				together, ranks = append(together, l), append(ranks, l.ranks...)
			} else {
				rest = append(rest, l)
			}
		}
		slices.Sort(ranks)
		innocent := slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { _, is := slices.BinarySearch(culprits, rank); return is })
		b := branch{Ranks: diagnose.FormatRanks(ranks), Culprit: len(innocent) == 0, Leads: len(innocent) < len(ranks)}
		for next(together[0]) != "" && !slices.ContainsFunc(together, func(l limb) bool { return next(l) != next(together[0]) }) {
			b.Frames = append(b.Frames, together[0].frames[0])
			for j := range together {
				together[j].frames = together[j].frames[1:]
			}
		}
		if slices.ContainsFunc(together, func(l limb) bool { return len(l.frames) > 0 }) {
			b.Children = grow(together, culprits)
		}
		branches, limbs = append(branches, b), rest
	}
	return branches
}

// noteworthy returns all GPUs of a small job, and of a large one those that are not healthy.
func noteworthy(gpus []gpu.GPU) []gpu.GPU {
	if len(gpus) > 16 {
		gpus = slices.DeleteFunc(slices.Clone(gpus), func(g gpu.GPU) bool { return g.Verdict == probes.Healthy })
		slices.SortStableFunc(gpus, func(a, b gpu.GPU) int { return strings.Compare(string(a.Verdict), string(b.Verdict)) })
	}
	return gpus[:min(len(gpus), maxBranches)]
}

// HTML writes a run as one page that needs nothing else, and runs no script.
func HTML(w io.Writer, r *record.Run) error {
	page, err := template.New("").Funcs(template.FuncMap{
		"plain": OneLine, "quote": func(words []string) string { return Quote(words...) }, "headline": Headline, "tree": treeOf, "noteworthy": noteworthy, "describe": describe,
		"facts": func(i record.Incident) string { return Incident(i, "") },
		"when":  func(t time.Time) string { return t.Local().Format(time.DateTime) },
	}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	hidden := max(len(r.Incidents)-maxIncidents, 0)
	return page.Execute(w, map[string]any{
		"Run": r, "Length": Duration(end(r).Sub(r.Started)), "End": end(r), "Lost": lost(r), "Chart": chartOf(r),
		"Incidents": r.Incidents[hidden:], "Hidden": hidden,
	})
}
