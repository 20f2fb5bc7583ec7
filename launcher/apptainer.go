package launcher

// This file carries the heartbeat socket and the hook into a container of Apptainer or Singularity.

import (
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

// folderInContainer is where the private folder is bound if a container has a /dev/shm and a /tmp of its own. Apptainer
// cannot create a mount point inside those, but it can at the top of the image.
const folderInContainer = "/.stepwatch"

// ApptainerNames lists the names under which Apptainer and Singularity are installed.
func ApptainerNames() []string { return []string{"apptainer", "singularity"} }

// IsApptainer reports whether a program is Apptainer or Singularity.
func IsApptainer(program string) bool {
	return slices.Contains(ApptainerNames(), filepath.Base(program))
}

// InApptainer reports whether a process runs in a container of Apptainer or Singularity.
func InApptainer(environ []string) bool {
	env := environment(environ)
	return env.has("APPTAINER_CONTAINER") || env.has("SINGULARITY_CONTAINER")
}

// ReportsImageWithoutShell recognises the line with which Apptainer refuses to start /bin/sh in an image that has none.
var ReportsImageWithoutShell = lazy.Compile(`FATAL: .*stat /bin/sh: no such file`).Matches

// ContainerNeeds lists what a job in a container needs from outside.
type ContainerNeeds struct {
	// Folder is the private folder with the socket and the hook.
	Folder string
	// Variables has entries of the form NAME=value. A value may be a path in Folder.
	Variables []string
	// PythonPath has the entries that go before the container's own PYTHONPATH.
	PythonPath []string
	// DefaultPythonPath has the entries that follow PythonPath if the container has no PYTHONPATH.
	DefaultPythonPath []string
}

// ThroughApptainer returns a command line of "apptainer exec" or "apptainer run" that gives the job what it needs. It
// returns any other command line unchanged, and also one with an option that stepwatch does not know.
//
// The variables are set by a shell inside the container, which then executes the job. Only there is the job's own
// PYTHONPATH known, which may come from the image, the host, --env or --env-file. Apptainer's own means to set a
// variable would replace that value.
func ThroughApptainer(args, environ []string, needs ContainerNeeds) []string {
	line, understood := parseApptainerLine(args, environ)
	if !understood || slices.ContainsFunc(line.command(), isOwnScript) {
		return args
	}
	var bind []string
	if line.hidesHostFolders() && !line.has("writable") { // No mount point can be made in a writable image.
		bind = []string{"--bind", needs.Folder + ":" + folderInContainer}
		needs = needs.movedTo(folderInContainer)
	}
	optionsAndImage := args[line.verbIndex+1 : line.imageIndex+1]
	setVariables := append(shellBefore(line.command()), "-c", needs.script(), "sh")
	return slices.Concat(args[:line.verbIndex], []string{"exec"}, bind, optionsAndImage, setVariables, line.command())
}

// shellBefore returns the shell that sets the variables for a command in a container. Debian's sh drops bash's exported
// functions, so bash is used where the command shows that the image has it.
func shellBefore(command []string) []string {
	if filepath.Base(command[0]) == "bash" {
		return []string{command[0], "-p"} // -p keeps bash from running $BASH_ENV.
	}
	return []string{"/bin/sh"}
}

// ApptainerMayRunPython reports whether a command line starts Python, a shell or a launcher in a container. Any other
// program may be a tool that has nothing to do with the training.
func ApptainerMayRunPython(args, environ []string) bool {
	line, understood := parseApptainerLine(args, environ)
	if !understood {
		return false
	}
	name := filepath.Base(line.command()[0])
	isScript := name == "runscript" || filepath.Ext(name) == ".py"
	return isScript || isTrainer(name) || IsWrapper(name) || IsNeverARank(name)
}

func (n ContainerNeeds) movedTo(folder string) ContainerNeeds {
	move := func(texts []string) (moved []string) {
		for _, text := range texts {
			moved = append(moved, strings.Replace(text, n.Folder, folder, 1))
		}
		return moved
	}
	n.Variables = move(n.Variables)
	n.PythonPath = move(n.PythonPath)
	n.Folder = folder
	return n
}

// script returns a shell script that sets the variables, and then executes its arguments.
func (n ContainerNeeds) script() string {
	var commands []string
	for _, variable := range n.Variables {
		commands = append(commands, "export "+quoteForShell(variable))
	}
	if len(n.PythonPath) > 0 {
		ownEntries := quoteForShell(strings.Join(n.PythonPath, ":"))
		withDefault := quoteForShell(strings.Join(slices.Concat(n.PythonPath, n.DefaultPythonPath), ":"))
		// The host's PYTHONPATH, which has these entries already, may have reached the container.
		commands = append(commands, `case $PYTHONPATH in *`+ownEntries+`*) ;; "") PYTHONPATH=`+withDefault+` ;; `+
			`*) PYTHONPATH=`+ownEntries+`:$PYTHONPATH ;; esac`, "export PYTHONPATH")
	}
	return strings.Join(append(commands, `exec "$@"`), "; ")
}

// isOwnScript recognises a result of ContainerNeeds.script.
func isOwnScript(arg string) bool { return strings.HasPrefix(arg, "export 'STEPWATCH_") }

func quoteForShell(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
