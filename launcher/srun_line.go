package launcher

import (
	"slices"
	"strconv"
	"strings"
)

// srunLine is a parsed command line of srun.
type srunLine struct {
	args []string
	// programIndex is where the tasks' command begins in args, or 0 if the parser cannot be sure.
	programIndex int
	// options has the values by long name, from the command line and from the environment.
	options map[string]string
	// valueIndex has, for each long option with a value on the command line, the last argument that ends in its value.
	valueIndex map[string]int
	// unknownOption is the option that has kept the parser from finding the tasks' command.
	unknownOption string
	// hasSiteOption means that an option is not one of Slurm's own.
	hasSiteOption bool
}

func parseSrunLine(args []string, env environment) srunLine {
	line := srunLine{args: args, options: map[string]string{}, valueIndex: map[string]int{}}
	for _, entry := range srunVariables {
		if value, set := env.lookup(entry.variable); set {
			line.options[entry.option] = value
		}
	}
	rest := args[1:]
	for len(rest) > 0 && strings.HasPrefix(rest[0], "-") && rest[0] != "-" {
		if rest[0] == "--" {
			rest = rest[1:]
			break
		}
		needsValue, understood := line.readOption(len(args) - len(rest))
		if !understood {
			line.unknownOption = rest[0]
			return line
		}
		rest = rest[1:]
		if needsValue != "" && len(rest) > 0 {
			line.options[needsValue] = rest[0]
			line.valueIndex[needsValue] = len(args) - len(rest)
			rest = rest[1:]
		}
	}
	if len(rest) > 0 {
		line.programIndex = len(args) - len(rest)
	}
	return line
}

// readOption parses the argument at an index, which starts with a dash. needsValue names the option that takes the next
// argument as its value, if any. understood is false if the parser cannot tell whether the next argument is a value.
func (l *srunLine) readOption(index int) (needsValue string, understood bool) {
	arg := l.args[index]
	long, isLong := strings.CutPrefix(arg, "--")
	if !isLong {
		return l.readShortOptions(arg[1:])
	}
	name, value, attached := strings.Cut(long, "=")
	option := expandSrunOption(name)
	// A single word that looks like an abbreviation, such as --prof, could equally be a site's own option.
	known := option == name || option != "" && strings.Contains(name, "-")
	l.hasSiteOption = l.hasSiteOption || !known
	if option != "" {
		l.options[option] = value
	}
	if option != "" && attached {
		l.valueIndex[option] = index
	}
	if !attached && slices.Contains(srunOptionsWithValue, option) {
		return option, known
	}
	return "", known || attached
}

// readShortOptions is readOption for an argument such as -luN2.
func (l *srunLine) readShortOptions(letters string) (needsValue string, understood bool) {
	for i := range len(letters) {
		option, known := srunShortOptions[letters[i]]
		if !known {
			return "", false
		}
		value := letters[i+1:]
		takesValue := slices.Contains(srunOptionsWithValue, option)
		if takesValue && value == "" {
			return option, true
		}
		if takesValue || strings.IndexByte(srunShortOptionsWithOptionalValue, letters[i]) >= 0 {
			l.options[option] = value
			return "", true
		}
		l.options[option] = ""
	}
	return "", true
}

// has reports whether any of the options is set.
func (l *srunLine) has(options ...string) bool {
	return slices.ContainsFunc(options, func(option string) bool {
		_, set := l.options[option]
		return set
	})
}

func (l *srunLine) heterogeneous() bool { return slices.Contains(l.args, ":") }

// startsNothing is true for a line such as "srun --help".
func (l *srunLine) startsNothing() bool {
	hasNoProgram := l.programIndex == 0 && l.unknownOption == ""
	return hasNoProgram || l.has("help", "usage", "version", "test-only")
}

// exports reports whether the tasks inherit a variable.
func (l *srunLine) exports(variable string) bool {
	if !l.has("export") {
		return true
	}
	return slices.ContainsFunc(strings.Split(l.options["export"], ","), func(name string) bool {
		return strings.EqualFold(name, "ALL") || name == variable
	})
}

// mayUseContainer reports whether pyxis or a site's own plugin may start the tasks in a container.
func (l *srunLine) mayUseContainer() bool {
	for option := range l.options {
		if strings.HasPrefix(option, "container-") {
			return true
		}
	}
	return l.hasSiteOption
}

// nodesNeeded returns how many nodes the Slurm step needs. It returns 0 if that number is unknown, or if the user has
// chosen the nodes.
func (l *srunLine) nodesNeeded() int {
	if l.programIndex == 0 || l.heterogeneous() || l.has("nodelist", "nodefile", "relative", "exclude") {
		return 0
	}
	minimum, _, _ := strings.Cut(l.options["nodes"], "-")
	count, _ := strconv.Atoi(minimum)
	return count
}
