package joblog

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
)

// This file knows the single lines of a Python traceback.

// PythonFrame is a line such as `File "train.py", line 12, in main`.
type PythonFrame struct {
	Function string
	File     string
	Line     int
	// InnermostFirst means that the line is in the form of faulthandler, which lists the innermost frame first.
	InnermostFirst bool
}

// ParsePythonFrame reads a frame from a text that begins with it.
func ParsePythonFrame(text string) (frame PythonFrame, found bool) {
	rest, isFrame := strings.CutPrefix(text, `File "`)
	frame.File, rest, found = strings.Cut(rest, `", line `)
	if !isFrame || !found {
		return PythonFrame{}, false
	}
	number, function, _ := strings.Cut(rest, " in ")
	frame.Line, _ = strconv.Atoi(strings.TrimSuffix(number, ","))
	frame.Function = function
	frame.InnermostFirst = function != "" && !strings.HasSuffix(number, ",")
	return frame, true
}

func (f PythonFrame) String() string {
	place := path.Base(f.File) + ":" + strconv.Itoa(f.Line)
	if f.Function == "" { // A syntax error has no function.
		return place
	}
	return f.Function + " (" + place + ")"
}

// beginsProgram reports whether the frame is the outermost one of a program. A traceback begins with the frame that has
// caught its exception, so one that begins with such a frame is most likely that of an uncaught exception.
func (f PythonFrame) beginsProgram() bool {
	return f.Function == "<module>" || f.Function == "_run_module_as_main"
}

// IsPythonFile reports whether the file of a frame is Python's, for the tools that list native frames in the same form.
func IsPythonFile(file string) bool {
	return strings.HasSuffix(file, ".py") || strings.HasPrefix(file, "<")
}

var ownHookFile = lazy.Compile(`/(?:stepwatch/_rescue/|stepwatch/_|_stepwatch_)\w+\.py$`)

// IsLibraryFile reports whether a Python file belongs to an installed package or to the standard library, and not to
// the user's own code.
func IsLibraryFile(file string) bool {
	return strings.Contains(file, "site-packages/") || strings.Contains(file, "dist-packages/") ||
		strings.Contains(file, "/lib/python3") || strings.HasPrefix(file, "<frozen") ||
		strings.Contains(file, "stepwatch") && ownHookFile.Matches(file) || hasAnyPrefix(file, shortLibraryFiles...)
}

// shortLibraryFiles begin the names that py-spy shows for the libraries in which a stack most often ends. It leaves out
// the folder in which a package is installed.
var shortLibraryFiles = []string{
	"torch/", "multiprocessing/", "multiprocess/", "concurrent/futures/", "asyncio/", "datasets/utils/", "filelock/",
	"distributed_c10d.py", "c10d_logger.py",
	"threading.py", "queue.py", "selectors.py", "socket.py", "ssl.py", "subprocess.py", "contextlib.py",
}

// exceptionSuffixes end the names of most exceptions.
var exceptionSuffixes = []string{"Error", "Exception", Interrupt}

// leadingName returns the name of a class with which a text begins, if a colon or nothing follows that name. Ray adds
// the original class in parentheses.
func leadingName(text string) string {
	length := lengthWhile(text, isClassByte)
	rest := text[length:]
	if original, after, closed := strings.Cut(rest, ")"); closed && strings.HasPrefix(original, "(") {
		if hasExceptionSuffix(original) && lengthWhile(original[1:], isClassByte) == len(original)-1 {
			rest = after
		}
	}
	if length == 0 || isDigit(text[0]) || rest != "" && rest != ":" && !strings.HasPrefix(rest, ": ") {
		return ""
	}
	return text[:length]
}

func isClassByte(char byte) bool {
	return isLetter(char) || isDigit(char) || char == '_' || char == '.'
}

func hasExceptionSuffix(name string) bool {
	return slices.ContainsFunc(exceptionSuffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

func isFailedImport(text string) bool {
	return hasAnyPrefix(text, "ImportError", "ModuleNotFoundError")
}

// IsException reports whether a text begins like the last line of a traceback, as "ValueError: bad sample" does. The
// word "Error" alone begins too many other lines.
func IsException(text string) bool {
	name := leadingName(text)
	return hasExceptionSuffix(name) && name != "Error"
}

// MayEndTraceback is IsException for a line that follows the frames of a traceback, where any class may stand. Other
// processes may have printed lines in between, so the name must still look like a class.
func MayEndTraceback(text string) bool {
	name := leadingName(text)
	class := name[strings.LastIndexByte(name, '.')+1:]
	if class == "" {
		return false
	}
	hasModule := len(class) < len(name) && !strings.HasSuffix(name, ".py")
	hasTwoWords := isUpper(class[0]) && class != strings.ToUpper(class) && class[1:] != strings.ToLower(class[1:])
	return hasExceptionSuffix(name) || (hasModule || hasTwoWords) && !strings.HasSuffix(class, "Warning")
}

// exceptionWithin returns the end of a text from an exception on, as in "Uncaught ValueError: bad sample", or "".
func exceptionWithin(text string) string {
	const maxOffset = 300
	if strings.IndexByte(text, 'E') < 0 {
		return ""
	}
	for _, suffix := range []string{"Error: ", "Exception: "} {
		end := strings.Index(firstBytes(text, maxOffset), suffix)
		start := end
		for start > 0 && isClassByte(text[start-1]) {
			start--
		}
		isCode := start > 0 && hasAnyPrefix(text, "except ", "raise ", "class ", "#")
		if start < end && !isCode && IsException(text[start:]) {
			return text[start:]
		}
	}
	return ""
}
