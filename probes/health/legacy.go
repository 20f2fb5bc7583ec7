package health

import (
	"stepwatch/diagnose"
	"stepwatch/probes"
)

// Failure is the former argument of Monitor.Probe. Pass the result of diagnose.SymptomsOf instead.
type Failure struct {
	Cause   diagnose.Cause
	Stepped bool
	Errors  []diagnose.ErrorLine
}

func symptomsOf(failure any) probes.Symptoms {
	if old, isOld := failure.(Failure); isOld {
		return diagnose.SymptomsOf(old.Cause, old.Stepped, old.Errors)
	}
	return failure.(probes.Symptoms)
}
