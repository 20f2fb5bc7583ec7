// Package slowdown decides when a job has slowed down, which means that its steps keep coming at less than half the
// rate that the run has held. It is pure, and has no say in whether a job is killed.
//
// The package works in four stages:
//
//  1. interval.go cuts the job's counts into intervals between steps, and leaves out the intervals in which the job has
//     visibly evaluated, saved or compiled.
//  2. window.go adds intervals up to windows. A pause of any length falls into a single window, so no evaluation, hang
//     or suspension can make several windows in a row slow.
//  3. history.go learns the usual rate from the windows, and finds stretches of slow windows.
//  4. detector.go asks for stack samples during such a stretch. The samples either show an evaluation that the counts
//     could not show, or say where the extra time goes.
//
// Begin with Detector.Observe.
package slowdown
