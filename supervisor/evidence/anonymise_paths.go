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
	// names holds the names that some path has shown to be those of folders.
	names map[string]bool
	// newPaths maps the path of a folder to its new path. It holds only the paths with a space or a bracket, whose
	// end cannot be found in a message.
	newPaths map[string]string
}

// learnPath notes the folders of a string that is one whole path.
func (f *folderRenamer) learnPath(wholePath string) {
	f.learnNames(wholePath)
	for dir := path.Dir(wholePath); strings.ContainsAny(dir, wordDelimiters); dir = path.Dir(dir) {
		if strings.Contains(dir, "/") {
			f.newPaths[dir] = f.renameFolder(dir)
		}
	}
}

// learnMessage notes the folders of the paths in a message.
func (f *folderRenamer) learnMessage(message string) {
	if !strings.Contains(message, "/") {
		return
	}
	for _, word := range wordWithSlash().FindAllString(message, -1) {
		if !plainRatio().MatchString(word) {
			f.learnNames(word)
		}
	}
}

// learnNames notes the names of those folders of a path that renamePath would rename.
func (f *folderRenamer) learnNames(wholePath string) {
	if systemPath().MatchString(wholePath) {
		return
	}
	for name := range strings.SplitSeq(path.Dir(wholePath), "/") {
		if libraryRoot().MatchString(name) {
			return
		}
		if !commonFolder().MatchString(name) {
			f.names[name] = true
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
		// A last part is taken for a folder if it has no dot, is a user's home, or is a folder in another path.
		isHome := i > 0 && parts[i-1] == "home"
		isFile := i == len(parts)-1 && strings.Contains(parts[i], ".") && !isHome && !f.names[parts[i]]
		if !isFile && !commonFolder().MatchString(parts[i]) && !isNewName(parts[i]) {
			parts[i] = fmt.Sprintf("dir%d", f.numbers.numberOf(parts[i]))
		}
	}
	return strings.Join(parts, "/")
}

// renameFolder is renamePath for a path whose last name is known to be a folder's, even if that name has a dot.
func (f *folderRenamer) renameFolder(dir string) string {
	return strings.TrimSuffix(f.renamePath(dir+"/"), "/")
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
	for _, dir := range longestFirst(slices.Collect(maps.Keys(f.newPaths))) {
		message = strings.ReplaceAll(message, dir, f.newPaths[dir])
	}
	message = quotedPath().ReplaceAllStringFunc(message, func(quoted string) string {
		quote := quoted[:1]
		return quote + f.renamePath(strings.Trim(quoted, quote)) + quote
	})
	return wordWithSlash().ReplaceAllStringFunc(message, f.renameWord)
}

// namesFolder reports whether the first half of a word such as "ada/exp1" is a folder. A number or a short word is not
// trusted, or a folder called "1" or "it" would change "1/2" and "it/s".
func (f *folderRenamer) namesFolder(name string) bool {
	const minLength = 3
	return f.names[name] && len(name) >= minLength && strings.Trim(name, "0123456789.") != ""
}

func (f *folderRenamer) renameWord(word string) string {
	first, _, _ := strings.Cut(word, "/")
	if plainRatio().MatchString(word) && !f.namesFolder(first) {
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
