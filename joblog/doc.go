// Package joblog reads what a job prints: which rank a line is from, whether it shows progress, and which errors it
// reports. The live relay and "stepwatch analyze" both read through this package, so they agree.
//
// Begin with Reader, in reader.go. ParseLine (line.go, prefixes.go) takes the prefixes off a line. The line then goes
// two ways:
//
//   - progress.go compares the line's counter with its earlier values. The counter comes from the user's rules, from
//     the formats of known trainers (formats.go), or from the general shape of a step (shape.go).
//   - assembler.go joins the lines of a traceback or an abort into one Error, and errorlist.go keeps those errors.
//
// loss.go also reads each line, and notices a training loss that stays NaN. survival.go says which errors the job has
// outlived.
//
// What an error means is not decided here, but by the rules of package diagnose. The package has no clock and no I/O.
package joblog
