package cli

import "runtime/debug"

// release is the version of the source. The build of the wheel and of the other packages reads it from here.
const release = "0.1.0"

// version adds the commit to the release, where the build knows it.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				return release + "+" + setting.Value[:min(len(setting.Value), 7)]
			}
		}
	}
	return release
}
