package launcher

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// These are the options of "exec" and "run" in Apptainer 1.x and SingularityCE 4.x, with the options that go before
// those words. Neither program takes abbreviations.
var (
	apptainerOptionsWithValue = strings.Fields(`
		add-caps app apply-cgroups authfile bind blkio-weight blkio-weight-device cdi-dirs config containlibs
		cpu-shares cpus cpuset-cpus cpuset-mems cwd data device dmtcp-launch dmtcp-restart dns docker-host
		docker-password docker-username drop-caps env env-file fusemount home hostname memory memory-reservation
		memory-swap mount netns-path network network-args no-env no-mount overlay pem-path pids-limit pwd
		runscript-timeout scratch security tmpdir workdir`)

	apptainerSwitches = strings.Fields(`
		allow-setuid cleanenv compat compat32 contain containall debug disable-cache docker-login fakeroot
		ignore-fakeroot-command ignore-subuid ignore-userns intel-hpu ipc keep-layers keep-privs net no-compat no-eval
		no-home no-https no-init no-nv no-oci no-pid no-privs no-rocm no-setgroups no-tmp-sandbox no-umask nocolor
		nohttps nv nvccli oci oom-kill-disable passphrase pid quiet rocm sharens silent tmp-sandbox underlay unsquash
		userns uts verbose writable writable-tmpfs`)

	apptainerShortGlobalOptions = map[byte]string{
		'c': "config", 'd': "debug", 'q': "quiet", 's': "silent", 'v': "verbose",
	}
	apptainerShortOptions = map[byte]string{
		'B': "bind", 'c': "contain", 'C': "containall", 'e': "cleanenv", 'f': "fakeroot", 'H': "home", 'i': "ipc",
		'n': "net", 'o': "overlay", 'p': "pid", 'S': "scratch", 'u': "userns", 'w': "writable", 'W': "workdir",
	}
)

// apptainerLine is a parsed command line of "apptainer exec" or "apptainer run".
type apptainerLine struct {
	args []string
	env  environment
	// verbIndex is the position of the word exec or run in args, and imageIndex that of the image.
	verbIndex, imageIndex int
	// options has the values of the command line's options, by long name. A switch has the value "true".
	options map[string]string
}

func parseApptainerLine(args []string, env environment) (line apptainerLine, understood bool) {
	line = apptainerLine{args: args, env: env, options: map[string]string{}}
	line.verbIndex, understood = line.readOptions(1, apptainerShortGlobalOptions)
	if !understood {
		return line, false
	}
	line.imageIndex, understood = line.readOptions(line.verbIndex+1, apptainerShortOptions)
	switch args[line.verbIndex] {
	case "exec":
		return line, understood && line.imageIndex+1 < len(args)
	case "run":
		// In OCI mode the image's entry point is no file that could be executed, and only "run" has a timeout.
		return line, understood && !line.has("oci") && !line.has("runscript-timeout")
	}
	return line, false
}

// readOptions reads options from a position on, and returns the position of the first word that is no option.
func (l apptainerLine) readOptions(index int, shortOptions map[byte]string) (next int, understood bool) {
	for ; index < len(l.args); index++ {
		arg := l.args[index]
		if arg == "--" {
			return index + 1, index+1 < len(l.args)
		}
		if !strings.HasPrefix(arg, "-") {
			return index, true
		}
		needsValue, known := l.readOption(arg, shortOptions)
		if !known {
			return index, false
		}
		if needsValue != "" && index+1 < len(l.args) {
			index++
			l.options[needsValue] = l.args[index]
		}
	}
	return index, false
}

// readOption reads one argument that starts with a dash. needsValue names the option that takes the next argument.
func (l apptainerLine) readOption(arg string, shortOptions map[byte]string) (needsValue string, known bool) {
	if long, isLong := strings.CutPrefix(arg, "--"); isLong {
		name, value, attached := strings.Cut(long, "=")
		if attached {
			l.options[name] = value
			return "", true
		}
		if slices.Contains(apptainerOptionsWithValue, name) {
			return name, true
		}
		l.options[name] = "true"
		return "", slices.Contains(apptainerSwitches, name)
	}
	for i := 1; i < len(arg); i++ {
		name, exists := shortOptions[arg[i]]
		takesValue := slices.Contains(apptainerOptionsWithValue, name)
		switch {
		case !exists:
			return "", false
		case takesValue && i+1 == len(arg):
			return name, true
		case takesValue:
			l.options[name] = arg[i+1:]
			return "", true
		}
		l.options[name] = "true"
	}
	return "", true
}

// value returns the value of an option, from the command line or from the variable that stands for the option.
func (l apptainerLine) value(option string) string {
	variable := strings.ToUpper(strings.ReplaceAll(option, "-", "_"))
	return cmp.Or(l.options[option], l.env.get("APPTAINER_"+variable), l.env.get("SINGULARITY_"+variable))
}

// has reports whether an option is given, and is not a switch that has been turned off.
func (l apptainerLine) has(option string) bool {
	isOn, err := strconv.ParseBool(l.value(option))
	return isOn || err != nil && l.value(option) != ""
}

// hidesHostFolders reports whether the container may lack the host's /dev/shm.
func (l apptainerLine) hidesHostFolders() bool {
	joinsInstance := strings.HasPrefix(l.args[l.imageIndex], "instance://") // Nothing can be bound into an instance.
	return !joinsInstance && slices.ContainsFunc([]string{"contain", "containall", "compat", "oci", "no-mount"}, l.has)
}

// command returns the command that runs in the container. For "run" that is the image's runscript.
func (l apptainerLine) command() []string {
	words := l.args[l.imageIndex+1:]
	if l.args[l.verbIndex] == "exec" {
		return words
	}
	runscript := "/.singularity.d/runscript"
	if app := cmp.Or(l.value("app"), l.value("appname")); app != "" {
		runscript = "/scif/apps/" + app + "/scif/runscript"
	}
	return append([]string{runscript}, words...)
}
