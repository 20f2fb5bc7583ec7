package evidence

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// wordDelimiters are the characters that end a path in a message.
const wordDelimiters = " \t\r\n\"'`()[]{}<>"

var (
	// wordWithSlash matches what may be a path in a message.
	wordWithSlash = lazy.Compile("[^\\s\"'`()\\[\\]{}<>]*/[^\\s\"'`()\\[\\]{}<>]*")
	// quotedPath matches a path as Python quotes it in an exception. The quotes show where the path ends.
	quotedPath = lazy.Compile(`'/[^'\n]*'|"/[^"\n]*"`)
	// plainRatio matches words such as "1/2", "it/s" and "I/O", which are no paths.
	plainRatio = lazy.Compile(`^[\w.%#]*\w/(?:\w+|[\d.]+)[.,:;]*$`)
	// nextPath matches where a list such as $PATH, or an assignment, goes on to an absolute path.
	nextPath  = lazy.Compile(`[:,;=]/`)
	urlScheme = lazy.Compile(`^[a-z][a-z0-9+]*://`)

	// systemPath matches the paths that are the same on every host.
	systemPath = lazy.Compile(`^/(?:` +
		`usr/(?:local/)?(?:lib|lib64|libexec|bin|sbin|include|share|cuda[\d.-]*|nvidia)|` +
		`lib|lib64|bin|sbin|etc|proc|sys|memfd:[^/]*)(?:/|$)|` +
		`^/dev/(?:(?:pts|shm|nvidia-caps|infiniband|dri)/)?[^/]*$`)
	// libraryRoot matches the folder of a Python installation. What lies below that folder is not the user's.
	libraryRoot = lazy.Compile(`^(?:site-packages|dist-packages|python3[.\dt]*)$`)
	// commonFolder matches the names that say nothing about a user, among them those that the rules look for.
	commonFolder = lazy.Compile(
		`^(?:|~|\.\.?|usr|dev|shm|lib|lib64|bin|src|tmp|var|home|stepwatch|torch|cuda|logs?|stdout|stderr)$`)
)

// folderRenamer gives folders the names dir1, dir2 and so on.
type folderRenamer struct {
	numbers aliases
	// known maps the path of a folder to its new path. It holds only the paths that a message would hide, because
	// they have a space or a bracket in them.
	known map[string]string
}

// learn notes the folders of a whole path.
func (f *folderRenamer) learn(wholePath string) {
	for dir := path.Dir(wholePath); strings.ContainsAny(dir, wordDelimiters); dir = path.Dir(dir) {
		if strings.Contains(dir, "/") {
			f.known[dir] = strings.TrimSuffix(f.renamePath(dir+"/"), "/")
		}
	}
}

// renamePath renames the folders of a string that is one whole path.
func (f *folderRenamer) renamePath(wholePath string) string {
	if !strings.Contains(wholePath, "/") || systemPath().MatchString(wholePath) {
		return wholePath
	}
	parts := strings.Split(wholePath, "/")
	for i := 0; i < len(parts) && !libraryRoot().MatchString(parts[i]); i++ {
		// A last part without a dot may be a folder, such as a user's home.
		isFile := i == len(parts)-1 && strings.Contains(parts[i], ".") && f.numbers[parts[i]] == 0
		if !isFile && !commonFolder().MatchString(parts[i]) && !isNewName(parts[i]) {
			parts[i] = fmt.Sprintf("dir%d", f.numbers.numberOf(parts[i]))
		}
	}
	return strings.Join(parts, "/")
}

// isNewName reports whether a folder has been renamed already.
func isNewName(name string) bool {
	return strings.HasPrefix(name, "dir") && strings.Trim(name[len("dir"):], "0123456789") == ""
}

// renameIn renames the folders of all paths and URLs in a message.
func (f *folderRenamer) renameIn(message string) string {
	if !strings.Contains(message, "/") {
		return message
	}
	for _, dir := range longestFirst(slices.Collect(maps.Keys(f.known))) {
		message = strings.ReplaceAll(message, dir, f.known[dir])
	}
	message = quotedPath().ReplaceAllStringFunc(message, func(quoted string) string {
		quote := quoted[:1]
		return quote + f.renamePath(strings.Trim(quoted, quote)) + quote
	})
	return wordWithSlash().ReplaceAllStringFunc(message, f.renameWord)
}

func (f *folderRenamer) renameWord(word string) string {
	if plainRatio().MatchString(word) {
		return word
	}
	if scheme := urlScheme().FindString(word); scheme != "" {
		return scheme + f.renamePath(word[len(scheme):]) // The host or the bucket is renamed as a folder is.
	}
	if found := nextPath().FindStringIndex(word); found != nil {
		slash := found[1] - 1
		return f.renameWord(word[:slash]) + f.renameWord(word[slash:])
	}
	withoutPunctuation := strings.TrimRight(word, ".,:;=")
	return f.renamePath(withoutPunctuation) + word[len(withoutPunctuation):]
}
