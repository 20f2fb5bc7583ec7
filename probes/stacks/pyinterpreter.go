package stacks

import (
	"errors"
	"path"
	"strings"
)

// interpreter is a CPython runtime in another process.
type interpreter struct {
	layout pythonLayout
	// runtimeAddress is the address of _PyRuntime.
	runtimeAddress uint64
	// codeTypeAddress is the address of PyCode_Type, by which a real code object is recognised.
	codeTypeAddress uint64
	// module is the executable or the libpython that holds the interpreter's code.
	module *module
}

var errNoPython = errors.New("not a Python process")

// findInterpreter looks for CPython in the executable and in any libpython. For a version that cannot be read, it
// returns an error together with an interpreter that has the version.
func findInterpreter(space *addressSpace) (*interpreter, error) {
	for _, mapping := range space.mappings {
		mayBePython := mapping.Path == space.program || strings.HasPrefix(path.Base(mapping.Path), "libpython")
		if !mapping.Executable() || !mayBePython {
			continue
		}
		location := space.locate(mapping.Start)
		if location.module == nil {
			continue
		}
		symbols := location.module.exportedSymbols(
			"_PyRuntime", "PyCode_Type", "Py_Version", "Py_NewRef", "PyFrame_GetCode")
		if symbols["_PyRuntime"] == 0 {
			continue
		}
		bias := mapping.Start - location.address
		runtime := bias + symbols["_PyRuntime"]
		layout, err := findLayout(space.memory, runtime, minorVersion(space.memory, symbols, bias))
		return &interpreter{
			layout:          layout,
			runtimeAddress:  runtime,
			codeTypeAddress: bias + symbols["PyCode_Type"],
			module:          location.module,
		}, err
	}
	return nil, errNoPython
}

// minorVersion reads Py_Version, which exists from 3.11 on. Before that, the newest function tells the version.
func minorVersion(memory *remoteMemory, symbols map[string]uint64, bias uint64) int {
	const minorByte = 2
	switch {
	case symbols["Py_Version"] != 0:
		return int(memory.u8(bias + symbols["Py_Version"] + minorByte))
	case symbols["Py_NewRef"] != 0:
		return 10
	case symbols["PyFrame_GetCode"] != 0:
		return 9
	}
	return 8
}
