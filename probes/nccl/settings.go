package nccl

import (
	"bufio"
	"io"
	"path/filepath"
	"strconv"
	"strings"

	"stepwatch/internal/lazy"
	"stepwatch/probes/gpu"
)

// maxConfigSize bounds what is read of a configuration file.
const maxConfigSize = 1 << 20

// Settings are the NCCL_ variables of one process, by name.
type Settings map[string]string

// SettingsOf picks NCCL's variables out of an environment.
func SettingsOf(environ []string) Settings {
	settings := Settings{}
	for _, entry := range environ {
		settings.addDefault(entry)
	}
	return settings
}

// addDefault adds a "NAME=value", unless the variable is already set.
func (s Settings) addDefault(entry string) {
	name, value, isAssignment := strings.Cut(entry, "=")
	_, isSet := s[name]
	if isAssignment && !isSet && strings.HasPrefix(name, "NCCL_") {
		s[name] = value
	}
}

// ConfigFiles lists the files that NCCL reads, in the order of their precedence. NCCL takes the home
// folder from $HOME or from the password database, depending on its version, so both can be given.
func (s Settings) ConfigFiles(homes ...string) (paths []string) {
	const systemFile = "/etc/nccl.conf"
	if chosen := s["NCCL_CONF_FILE"]; chosen != "" {
		return []string{chosen, systemFile}
	}
	for _, home := range homes {
		if home != "" {
			paths = append(paths, filepath.Join(home, ".nccl.conf"))
		}
	}
	return append(paths, systemFile)
}

// AddConfig reads a configuration file as NCCL does. A line is NAME=value, with nothing trimmed or
// unquoted. The environment, an earlier file and an earlier line all take precedence.
func (s Settings) AddConfig(file io.Reader) {
	lines := bufio.NewScanner(io.LimitReader(file, maxConfigSize))
	lines.Buffer(nil, maxConfigSize)
	for lines.Scan() {
		s.addDefault(lines.Text())
	}
}

var leadingInteger = lazy.Compile(`^\s*([+-]?(?:0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]+))`)

// parseInteger reads a value as C's strtol does with base 0. What follows the number is ignored, and a value
// that does not start with a number is 0.
func parseInteger(value string) int64 {
	match := leadingInteger().FindStringSubmatch(value)
	if match == nil {
		return 0
	}
	number, _ := strconv.ParseInt(match[1], 0, 64)
	return number
}

var (
	// namedLevels maps each level to the farthest path between two GPUs that the level includes.
	namedLevels = map[string]gpu.PathType{
		"LOC": gpu.PathLOC,
		"NVL": gpu.PathNVL, "NVB": gpu.PathNVL, "C2C": gpu.PathNVL,
		"PIX": gpu.PathPIX,
		"PXB": gpu.PathPXB, "P2C": gpu.PathPXB, "PXN": gpu.PathPXB,
		"PHB": gpu.PathPHB,
		"SYS": gpu.PathSYS,
	}
	// numberedLevels has the levels that NCCL_P2P_LEVEL takes as numbers. A higher number means the last level.
	numberedLevels = []gpu.PathType{gpu.PathLOC, gpu.PathPIX, gpu.PathPXB, gpu.PathPHB, gpu.PathSYS}
)

// DefaultP2PLevel keeps NCCL from copying directly across a host bridge. NCCL makes an exception for two
// GPUs on an AMD CPU.
const DefaultP2PLevel = gpu.PathPXB

// P2PLevel returns the farthest path over which the settings let NCCL copy directly between GPUs. It
// returns the fallback if the settings do not say.
func (s Settings) P2PLevel(fallback gpu.PathType) gpu.PathType {
	if parseInteger(s["NCCL_P2P_DISABLE"]) == 1 {
		return gpu.PathLOC
	}
	value := s["NCCL_P2P_LEVEL"]
	if level, isNamed := namedLevels[value]; isNamed {
		return level
	}
	if value != "" && '0' <= value[0] && value[0] <= '9' {
		return numberedLevels[min(parseInteger(value), int64(len(numberedLevels)-1))]
	}
	return fallback
}
