// Package envlist reads an environment that is given as a list of NAME=value entries, such as that of another process.
package envlist

import "strings"

// Lookup is os.LookupEnv for a list. Like getenv in C, it takes the first entry that has the name.
func Lookup(environ []string, name string) (value string, isSet bool) {
	for _, entry := range environ {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value, true
		}
	}
	return "", false
}

// Get is os.Getenv for a list.
func Get(environ []string, name string) string {
	value, _ := Lookup(environ, name)
	return value
}
