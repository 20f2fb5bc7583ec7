package stacks

import (
	"io"
	"path"
	"slices"
	"sort"

	"stepwatch/internal/procfs"
)

// addressSpace translates the addresses of one process into those of its modules.
type addressSpace struct {
	process procfs.Dir
	// program is the path of the process's executable.
	program string
	memory  *remoteMemory
	// mappings is sorted by address.
	mappings []procfs.Mapping
	cache    *moduleCache
	// modules has the result of moduleOf by the start of each mapping.
	modules map[uint64]*module
}

func newAddressSpace(process procfs.Dir, maps procfs.Maps, memory io.ReaderAt, cache *moduleCache) *addressSpace {
	return &addressSpace{
		process:  process,
		program:  process.Exe(),
		memory:   newRemoteMemory(memory),
		mappings: slices.Collect(maps.All()),
		cache:    cache,
		modules:  map[uint64]*module{},
	}
}

// codeMapping returns the executable mapping that holds an address, if there is one.
func (s *addressSpace) codeMapping(address uint64) (procfs.Mapping, bool) {
	i := sort.Search(len(s.mappings), func(i int) bool { return s.mappings[i].End > address })
	if i == len(s.mappings) || s.mappings[i].Start > address || !s.mappings[i].Executable() {
		return procfs.Mapping{}, false
	}
	return s.mappings[i], true
}

// codeLocation says where an instruction lies in its file. It is zero for an address that holds no code.
type codeLocation struct {
	executable bool
	path       string
	// module is nil if the file cannot be read.
	module *module
	// address is the instruction's address in the module. Without a module it is the offset in the file.
	address uint64
}

func (s *addressSpace) locate(address uint64) codeLocation {
	mapping, isCode := s.codeMapping(address)
	if !isCode {
		return codeLocation{}
	}
	location := codeLocation{executable: true, path: mapping.Path, address: address - mapping.Start + mapping.Offset}
	if module := s.moduleOf(mapping); module != nil {
		if bias, ok := module.loadBias(mapping); ok {
			location.module = module
			location.address = address - bias
		}
	}
	return location
}

// moduleOf returns the module whose code a mapping holds, or nil.
func (s *addressSpace) moduleOf(mapping procfs.Mapping) *module {
	module, known := s.modules[mapping.Start]
	if known {
		return module
	}
	key := mapping.FileID + mapping.Path
	switch {
	case mapping.Path == "[vdso]": // The kernel's own library is in no file.
		size := mapping.End - mapping.Start
		module = parseModule(io.NewSectionReader(s.memory.source, int64(mapping.Start), int64(size)))
	case mapping.Path == s.program: // The link works even if the file was replaced.
		module = s.cache.get(key, s.process.ExeLink())
	case path.IsAbs(mapping.Path): // The process may be in a container.
		module = s.cache.get(key, s.process.InRoot(mapping.Path), mapping.Path)
	}
	s.modules[mapping.Start] = module
	return module
}

// ruleAt returns the unwind rule for an instruction, or nil, and the address at which the instruction's function
// starts in the process.
func (s *addressSpace) ruleAt(address uint64) (rule *unwindRule, functionStart uint64) {
	location := s.locate(address)
	if location.module == nil {
		return nil, 0
	}
	rule = location.module.ruleAt(location.address)
	if rule == nil {
		return nil, 0
	}
	return rule, address - location.address + rule.functionStart
}

// callBefore reports whether an address follows a call instruction. target is where a direct call leads.
func (s *addressSpace) callBefore(address uint64) (target uint64, isCall bool) {
	var code [8]byte
	_, isCode := s.codeMapping(address)
	if !isCode || !s.memory.read(address-uint64(len(code)), code[:]) {
		return 0, false
	}
	return endsInCall(code, address)
}
