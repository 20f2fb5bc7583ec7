package procfs

import "strings"

// Mount is a mounted file system.
type Mount struct {
	Point string
	Type  string // such as "nfs4"
}

// Mounts lists file systems in the order in which they were mounted.
type Mounts []Mount

// Mounts reads the mounts that a process sees. It does not ask any of those file systems, which may hang.
func (d Dir) Mounts() Mounts { return parseMounts(readText(d.path("mounts"))) }

var unescapeMountPoint = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// parseMounts reads lines of the form "SOURCE POINT TYPE OPTIONS 0 0".
func parseMounts(text string) Mounts {
	var mounts Mounts
	for line := range strings.Lines(text) {
		var fields [3]string
		if splitFields(line, fields[:]) == len(fields) {
			mounts = append(mounts, Mount{Point: unescapeMountPoint.Replace(fields[1]), Type: fields[2]})
		}
	}
	return mounts
}

// Holding returns the innermost mount that holds an absolute path, or the zero Mount. Of several mounts on one point,
// the last hides the others.
func (m Mounts) Holding(path string) Mount {
	var innermost Mount
	for _, mount := range m {
		holds := strings.HasPrefix(path+"/", strings.TrimSuffix(mount.Point, "/")+"/")
		if holds && len(mount.Point) >= len(innermost.Point) {
			innermost = mount
		}
	}
	return innermost
}
