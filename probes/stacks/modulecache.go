package stacks

import (
	"os"
	"sync"
)

// moduleCache opens each module once, however many processes map it. It is safe for concurrent use.
type moduleCache struct {
	mu sync.Mutex
	// openers has a function for each key, which opens the module on its first call.
	openers map[string]func() *module
	files   []*os.File
}

// get returns the module for a key, or nil if the module cannot be read. The first call for a key tries the paths in
// their order.
func (c *moduleCache) get(key string, paths ...string) *module {
	c.mu.Lock()
	if c.openers == nil {
		c.openers = map[string]func() *module{}
	}
	open := c.openers[key]
	if open == nil {
		open = sync.OnceValue(func() *module { return c.open(paths) })
		c.openers[key] = open
	}
	c.mu.Unlock()
	return open() // Opening can hang on a file system, so it happens outside the lock.
}

func (c *moduleCache) open(paths []string) *module {
	for _, path := range paths {
		// A device can be mapped too, and opening a device could have effects.
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() {
			continue
		}
		file, err := os.Open(path)
		if err != nil {
			continue
		}
		c.mu.Lock()
		c.files = append(c.files, file)
		c.mu.Unlock()
		return parseModule(file)
	}
	return nil
}

func (c *moduleCache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, file := range c.files {
		file.Close()
	}
}
