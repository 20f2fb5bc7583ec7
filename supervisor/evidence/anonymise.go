package evidence

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// This file walks through the strings of a file. anonymise_paths.go and anonymise_hosts.go rewrite them.

var gpuUUID = lazy.Compile(`\b(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b`)

// hostWithPort matches the end of a text such as "HTTP 503 from example.org:443".
var hostWithPort = lazy.Compile(`\S+:\d+$`)

// Anonymiser replaces the names of hosts and folders, and the UUIDs of GPUs, with numbered names. It keeps the names
// of files and functions, and the rest of the job's messages. The same name gets the same number in every file.
type Anonymiser struct {
	hosts   hostRenamer
	folders folderRenamer
	gpus    aliases
	// servers numbers the hosts that the job has talked to, and the IP addresses of its own nodes.
	servers aliases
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
	return &Anonymiser{
		hosts:   hostRenamer{numbers: aliases{}},
		folders: folderRenamer{numbers: aliases{}, names: map[string]bool{}, newPaths: map[string]string{}},
		gpus:    aliases{},
		servers: aliases{},
	}
}

// Anonymise returns an anonymised copy of a file.
func (a *Anonymiser) Anonymise(file *File) (*File, error) {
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

	// One string can show where a folder's name ends, or that a name with a dot is a folder, when another string does
	// not. So all strings are read before any is changed.
	rewriteStrings("", document, func(key, text string) string {
		if holdsPath(key) {
			a.folders.learnPath(text)
		} else {
			a.folders.learnMessage(text)
		}
		return text
	})
	a.hosts.learn(file.hostNames())
	data, err = json.Marshal(rewriteStrings("", document, a.rewriteField))
	if err != nil {
		return nil, err
	}
	anonymised := &File{}
	return anonymised, json.Unmarshal(data, anonymised)
}

// holdsPath reports whether the value of a JSON key is one whole path.
func holdsPath(key string) bool { return key == "file" || key == "path" || key == "mount" }

// holdsOwnWord reports whether the value of a JSON key is one of stepwatch's fixed words, such as a cause. A host that
// is called "gpu" must not change "gpu-fault".
func holdsOwnWord(key string) bool {
	keys := []string{"absence", "action", "activity", "cause", "check", "form", "stage", "trigger", "verdict"}
	return slices.Contains(keys, key)
}

func (f *File) hostNames() []string {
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
	return slices.Sorted(maps.Keys(names))
}

// rewriteStrings replaces every string in a decoded JSON value, in place. key is the JSON key of the value.
func rewriteStrings(key string, value any, rewrite func(key, text string) string) any {
	switch value := value.(type) {
	case string:
		return rewrite(key, value)
	case []any:
		for i := range value {
			value[i] = rewriteStrings(key, value[i], rewrite)
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			value[key] = rewriteStrings(key, value[key], rewrite)
		}
	}
	return value
}

func (a *Anonymiser) rewriteField(key, text string) string {
	switch {
	case holdsOwnWord(key):
		return text
	case key == "function": // A host that is called "train" must not rename the function train.
		return text
	case key == "address", key == "": // The addresses of a node are listed under the empty name.
		return a.renameServer(text)
	case key == "peer", key == "last_failure":
		return hostWithPort().ReplaceAllStringFunc(text, func(address string) string {
			colon := strings.LastIndexByte(address, ':')
			return a.renameServer(address[:colon]) + address[colon:]
		})
	case key == "file": // A host that is called "train" must not rename train.py.
		return a.folders.renamePath(text)
	case key == "mount":
		return a.hosts.renameIn(a.folders.renameFolder(text))
	case holdsPath(key): // The names of logs often hold the name of their host.
		return a.hosts.renameIn(a.folders.renamePath(text))
	}
	text = gpuUUID().ReplaceAllStringFunc(text, func(uuid string) string {
		return fmt.Sprintf("%s00000000-0000-0000-0000-%012d", uuid[:len("GPU-")], a.gpus.numberOf(uuid))
	})
	return a.hosts.renameIn(a.folders.renameIn(text))
}

// renameServer keeps only the name of the loopback interface, which tells nothing about a site.
func (a *Anonymiser) renameServer(host string) string {
	if host == "127.0.0.1" || host == "localhost" {
		return host
	}
	return fmt.Sprintf("server%d", a.servers.numberOf(host))
}
