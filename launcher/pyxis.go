package launcher

// This file mounts the stepwatch binary into the containers of pyxis, the Slurm plugin behind "srun --container-image".

import (
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

const (
	// PyxisDir is stepwatch's folder in a pyxis container. enroot puts a tmpfs on /var/run, so nothing in this folder
	// stays in a named or saved container.
	PyxisDir = "/var/run/stepwatch"
	// EnrootLockFile exists in every container of enroot, the runtime of pyxis. No variable marks such a container.
	EnrootLockFile = "/.lock"

	pyxisBinary         = PyxisDir + "/stepwatch"
	pyxisMountsOption   = "container-mounts"
	pyxisMountsVariable = "PYXIS_CONTAINER_MOUNTS"
	// maxPyxisVariable is the length from which pyxis ignores the value of a variable.
	maxPyxisVariable = 4096
	// maxWorkDirDepth is the depth of the deepest working directory from which the mount's source is found.
	maxWorkDirDepth = 24
)

// sallocMountsVariables are those in which salloc hands its --container-mounts on to srun.
var sallocMountsVariables = []string{
	"SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_mounts",
	"_SLURM_SPANK_OPTION_pyxis_container_mounts",
}

// mountablePath matches the paths that pyxis passes on unchanged. pyxis splits a mount at commas and colons, and writes
// the paths into a shell script that prints a line of an fstab.
var mountablePath = lazy.Compile(`^/[\pL\pN/._+@=~%-]+$`)

// usesPyxis reports whether pyxis starts the tasks in a container.
func (l *srunLine) usesPyxis() bool { return l.has("container-image", "container-name") }

// mountsStepwatch reports whether stepwatch adds its binary to the mounts of the tasks' container.
func (c srunCommand) mountsStepwatch() bool {
	reason, _ := c.whyNoAgent()
	if reason != "" || !c.line.usesPyxis() || c.line.startsNothing() || !mountablePath.Matches(c.host.Stepwatch) {
		return false
	}
	// A running container takes no more mounts, and pyxis would say so in the job's output.
	if strings.HasSuffix(c.line.options["container-name"], ":exec") {
		return false
	}
	// A variable that only the tasks get, or that they do not get, makes it uncertain which mounts the user has.
	exportsMounts := strings.Contains(c.line.options["export"], pyxisMountsVariable)
	return !exportsMounts && c.line.exports("ALL")
}

// pyxisMount returns the entry of --container-mounts for the stepwatch binary.
//
// A node that lacks the binary must still run the job. enroot's nofail allows that, but pyxis fails the task before
// enroot starts if a source is missing. pyxis checks only absolute sources, so this source is a relative path that
// leads to the root through "..".
func pyxisMount(binary string) string {
	source := strings.Repeat("../", maxWorkDirDepth) + strings.TrimPrefix(binary, "/")
	return source + ":" + pyxisBinary + ":ro+nofail+silent"
}

// withPyxisMount adds the stepwatch binary to the container's mounts. args is a copy of the command line, in which no
// option has moved.
//
// Only one list of mounts reaches the nodes: that of the last --container-mounts, or else that of salloc, or else that
// of PYXIS_CONTAINER_MOUNTS. That list is extended where it stands. The binary comes first, so that its mount point is
// never created in a folder that the user has mounted.
func (c srunCommand) withPyxisMount(args []string) (extended, variables []string) {
	mount := pyxisMount(c.host.Stepwatch)
	if index, given := c.line.valueIndex[pyxisMountsOption]; given {
		usersMounts := c.line.options[pyxisMountsOption]
		args[index] = strings.TrimSuffix(args[index], usersMounts) + mount + "," + usersMounts
		return args, nil
	}

	env := environment(c.host.Environ)
	for _, name := range sallocMountsVariables {
		if env.has(name) {
			variables = append(variables, name+"="+mount+","+env.get(name))
		}
	}
	_, imageIsOption := c.line.valueIndex["container-image"]
	_, nameIsOption := c.line.valueIndex["container-name"]
	switch {
	case len(variables) > 0:
		return args, variables
	case env.has(pyxisMountsVariable):
		mounts := mount + "," + env.get(pyxisMountsVariable)
		if len(mounts) >= maxPyxisVariable {
			return args, nil
		}
		return args, []string{pyxisMountsVariable + "=" + mounts}
	case imageIsOption || nameIsOption:
		return slices.Insert(args, 1, "--"+pyxisMountsOption+"="+mount), nil
	}
	// Only variables have asked for a container. pyxis may not be installed, and srun would then refuse the option.
	return args, []string{pyxisMountsVariable + "=" + mount}
}

// remedyForMissingBinary says what to do about tasks that do not see the stepwatch binary.
func (c srunCommand) remedyForMissingBinary() string {
	switch {
	case !c.line.usesPyxis():
		return "install stepwatch at that path on all nodes"
	case !mountablePath.Matches(c.host.Stepwatch):
		return "install stepwatch at a path without spaces, commas, colons or quotes, which pyxis can mount"
	case c.line.has("container-name"):
		return "install it at that path on all nodes; a container that is already running " +
			"must have been started under stepwatch"
	}
	return "install it at that path on all nodes, and leave /var/run out of --container-mounts"
}
