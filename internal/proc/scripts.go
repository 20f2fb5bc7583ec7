package proc

// This file reads the shell scripts that a command is about to run.

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

const (
	// maxScriptSize is the size of the largest wrapper script that is read.
	maxScriptSize = 1 << 20
	// maxScripts bounds the files that ShellScriptsOf tries to read.
	maxScripts = 16
)

var (
	shells = []string{"sh", "bash", "dash", "zsh", "ksh"}
	// namedScript matches a file that is sourced, or whose name ends in .sh, outside comments. Its groups have the
	// path.
	namedScript = lazy.Compile(`(?m)^[^#\n]*?(?:(?:^|[\s;&])(?:source|\.) +"?([\w./-]+)|(\$?[\w./-]+\.sh)\b)`)
	// leadingVariable matches the start of a path such as $ROOT/env.sh. Most such variables hold the script's folder.
	leadingVariable = lazy.Compile(`^\$\w+`)
)

// ShellScriptsOf returns the texts that a shell may run for a command, and those of the scripts that they name. It
// finds a script only in the working directory, beside the command's script, or one folder above that. It can block.
func ShellScriptsOf(argv []string) []string {
	texts := append(scriptsOf(argv), strings.Join(argv, "\n"))
	if filepath.Base(argv[0]) == "make" {
		texts = append(texts, ReadScript("Makefile"))
	}
	folders := []string{"."}
	for _, arg := range argv {
		if strings.Contains(arg, "/") && !strings.ContainsAny(arg, " \n") {
			folders = append(folders, filepath.Dir(arg), filepath.Dir(filepath.Dir(arg)))
		}
	}
	tried := map[string]bool{}
	for i := 0; i < len(texts); i++ {
		for _, match := range namedScript().FindAllStringSubmatch(texts[i], -1) {
			path := match[1] + match[2]
			if tried[path] || len(tried) == maxScripts {
				continue
			}
			tried[path] = true
			text := ReadScript(path)
			for _, folder := range folders {
				if text == "" {
					text = ReadScript(filepath.Join(folder, leadingVariable().ReplaceAllString(path, "")))
				}
			}
			texts = append(texts, text)
		}
	}
	return texts
}

// scriptsOf returns the texts that a shell may run for a command.
func scriptsOf(argv []string) []string {
	shellIndex := slices.IndexFunc(argv, func(arg string) bool { return slices.Contains(shells, filepath.Base(arg)) })
	if shellIndex < 0 {
		return []string{ReadScript(lookPath(argv[0]))}
	}
	for _, arg := range argv[shellIndex+1:] {
		if !strings.HasPrefix(arg, "-") {
			// After "sh -c" the argument is the script itself. Otherwise the argument is the script's path.
			return []string{arg, ReadScript(arg)}
		}
	}
	return nil
}

// ReadScript returns the text of a small, regular file, or "". Reading a pipe would take the script from the shell.
func ReadScript(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxScriptSize {
		return ""
	}
	text, _ := os.ReadFile(path)
	isCompiledProgram := bytes.IndexByte(text, 0) >= 0
	if isCompiledProgram {
		return ""
	}
	return string(text)
}
