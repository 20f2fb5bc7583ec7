// Package demo holds the training that `stepwatch demo` runs.
package demo

import _ "embed" // The go:embed directive needs this import.

// Script is a data-parallel training in plain Python that hangs once.
//
//go:embed train.py
var Script []byte
