package evidence

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

var (
	// absolutePath matches a path with the character before it. That character keeps URLs and "1/2" out.
	absolutePath = lazy.Compile(`(?:^|[\s"'(\[=,])(?:/[^\s/"'()\[\],:;]+)+`)
	// systemPath matches the paths that are the same on every machine.
	systemPath = lazy.Compile(`^/(?:usr|lib|lib64|bin|sbin|etc|dev|proc|sys|memfd)(?:/|$)`)
	// libraryRoot matches the folder of a Python installation. What lies below that folder is not the user's.
	libraryRoot = lazy.Compile(`^(?:site-packages|dist-packages|python3[.\dt]*)$`)
	// commonFolder matches the names that say nothing about a user, among them those that the rules look for.
	commonFolder = lazy.Compile(`^(?:lib|lib64|bin|src|tmp|var|home|stepwatch|torch|cuda|logs?|stdout|stderr)$`)
	gpuUUID      = lazy.Compile(`\b(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b`)
	hostWord     = lazy.Compile(`[\w.-]*\w`)
)

// Anonymiser replaces the names of hosts and folders, and the UUIDs of GPUs, with numbered names. It keeps the names
// of files and functions, and the rest of the job's messages. The same name gets the same number in every file.
type Anonymiser struct {
	hosts, folders, gpus aliases
}

// aliases numbers names in the order in which they are met.
type aliases map[string]int

func (a aliases) numberOf(name string) int {
	if a[name] == 0 {
		a[name] = len(a) + 1
	}
	return a[name]
}

// NewAnonymiser returns an anonymiser that has met no name.
func NewAnonymiser() *Anonymiser {
	return &Anonymiser{hosts: aliases{}, folders: aliases{}, gpus: aliases{}}
}

// Anonymise returns an anonymised copy of a file.
func (a *Anonymiser) Anonymise(file *File) (*File, error) {
	// The hosts are numbered in the order of their names, since the rules sort by name.
	for _, host := range slices.Sorted(maps.Keys(file.hostNames())) {
		a.hosts.numberOf(host)
	}
	data, err := json.Marshal(file)
	if err != nil {
		return nil, err
	}
	var document any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber() // A float64 would round the times, which are in nanoseconds.
	if err := decoder.Decode(&document); err != nil {
		return nil, err
	}
	data, err = json.Marshal(a.rewrite(document))
	if err != nil {
		return nil, err
	}
	anonymised := &File{}
	return anonymised, json.Unmarshal(data, anonymised)
}

func (f *File) hostNames() map[string]bool {
	names := map[string]bool{f.Host: true}
	for _, segment := range f.Segments {
		for _, input := range segment.Inputs {
			if input.Look != nil {
				for _, node := range input.Look.Facts.Nodes {
					names[node.Name] = true
				}
			}
			if input.Ending != nil {
				for _, node := range input.Ending.Nodes {
					names[node.Name] = true
				}
			}
		}
	}
	delete(names, "")
	return names
}

// rewrite anonymises every string in a decoded JSON value, in place.
func (a *Anonymiser) rewrite(value any) any {
	switch value := value.(type) {
	case string:
		return a.rewriteText(value)
	case []any:
		for i := range value {
			value[i] = a.rewrite(value[i])
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			value[key] = a.rewrite(value[key])
		}
	}
	return value
}

func (a *Anonymiser) rewriteText(text string) string {
	replace := func(pattern *regexp.Regexp, with func(string) string) {
		text = pattern.ReplaceAllStringFunc(text, with)
	}
	replace(absolutePath(), func(match string) string {
		start := strings.Index(match, "/")
		return match[:start] + a.rewritePath(match[start:])
	})
	replace(gpuUUID(), func(uuid string) string {
		return fmt.Sprintf("%s00000000-0000-0000-0000-%012d", uuid[:len("GPU-")], a.gpus.numberOf(uuid))
	})
	replace(hostWord(), func(word string) string {
		shortName, _, _ := strings.Cut(word, ".")
		if number := max(a.hosts[word], a.hosts[shortName]); number > 0 {
			return fmt.Sprintf("node%02d", number)
		}
		return word
	})
	return text
}

func (a *Anonymiser) rewritePath(path string) string {
	if systemPath().MatchString(path) {
		return path
	}
	parts := strings.Split(path, "/")
	for i := 1; i < len(parts) && !libraryRoot().MatchString(parts[i]); i++ {
		// A last part without a dot may be a folder, such as a user's home.
		isFile := i == len(parts)-1 && strings.Contains(parts[i], ".") && a.folders[parts[i]] == 0
		if !isFile && !commonFolder().MatchString(parts[i]) {
			parts[i] = fmt.Sprintf("dir%d", a.folders.numberOf(parts[i]))
		}
	}
	return strings.Join(parts, "/")
}
