package stacks

import (
	"io"
	"os"
	"strings"
	"sync"
)

// library opens each module once, however many processes map it.
type library struct {
	mu      sync.Mutex
	modules map[string]func() *module
	files   []*os.File
}

func (l *library) module(key string, paths ...string) *module {
	l.mu.Lock()
	if l.modules == nil {
		l.modules = map[string]func() *module{}
	}
	open := l.modules[key]
	if open == nil {
		// Opening can hang on a file system, so it happens outside the lock.
		open = sync.OnceValue(func() *module { return l.open(paths) })
		l.modules[key] = open
	}
	l.mu.Unlock()
	return open()
}

func (l *library) open(paths []string) *module {
	for _, path := range paths {
		// Opening a device, which can be mapped too, could have effects.
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		if file, err := os.Open(path); err == nil {
			l.mu.Lock()
			l.files = append(l.files, file)
			l.mu.Unlock()
			m, _ := newModule(file)
			return m
		}
	}
	return nil
}

func (l *library) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, file := range l.files {
		file.Close()
	}
}

// space is the address space of one process.
type space struct {
	pid      int
	exe      string
	memory   *memory
	mappings mappings
	library  *library
	loaded   map[uint64]*module // by the start of a mapping
}

// location is an address as its module knows it.
type location struct {
	executable bool
	path       string
	module     *module // nil if it cannot be read
	address    uint64
}

func (s *space) locate(address uint64) location {
	code, ok := s.mappings.find(address)
	if !ok || !code.executable {
		return location{}
	}
	where := location{executable: true, path: code.path, address: address - code.start + code.offset}
	if m := s.module(code); m != nil {
		if bias, ok := m.bias(code); ok {
			where.module, where.address = m, address-bias
		}
	}
	return where
}

func (s *space) module(code mapping) *module {
	m, known := s.loaded[code.start]
	if known {
		return m
	}
	switch {
	case code.path == "[vdso]":
		m, _ = newModule(io.NewSectionReader(s.memory.source, int64(code.start), int64(code.end-code.start)))
	case code.path == s.exe: // this link works even if the file was replaced
		m = s.library.module(code.file+code.path, procPath(s.pid, "exe"))
	case strings.HasPrefix(code.path, "/"): // the process may be in a container
		m = s.library.module(code.file+code.path, procPath(s.pid, "root")+code.path, code.path)
	}
	s.loaded[code.start] = m
	return m
}

// rule returns the unwind rule for an instruction, and the address at which its function starts.
func (s *space) rule(address uint64) (*unwindRule, uint64) {
	where := s.locate(address)
	if where.module == nil {
		return nil, 0
	}
	rule := where.module.rule(where.address)
	if rule == nil {
		return nil, 0
	}
	return rule, address - where.address + rule.function
}

// callBefore reports whether address follows a call instruction, and for a direct call its target.
func (s *space) callBefore(address uint64) (uint64, bool) {
	var code [8]byte
	if m, ok := s.mappings.find(address); !ok || !m.executable || !s.memory.read(address-8, code[:]) {
		return 0, false
	}
	return endsInCall(code, address)
}
