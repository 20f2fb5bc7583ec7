package secret

import (
	"encoding/json"
	"net/url"
	"path"
	"slices"
	"strings"
)

const (
	lowercase = "abcdefghijklmnopqrstuvwxyz"
	uppercase = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	digits    = "0123456789"
)

// settingValues switch something on or off, whatever the name of the setting is.
var settingValues = []string{
	"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "default", "enabled", "disabled",
	"required", "optional",
}

// fileExtensions mark a value as the name of the file that holds the secret.
var fileExtensions = []string{
	".json", ".yaml", ".yml", ".toml", ".txt", ".pem", ".key", ".crt", ".p12", ".env", ".py", ".sh",
}

// isSecret reports whether a value is a secret, given what its name says.
func isSecret(name nameClass, value string) bool {
	value = strings.TrimSpace(value)
	switch {
	case name == ordinaryName:
		return false
	case slices.Contains(settingValues, strings.ToLower(value)):
		return false
	case isPath(value), isReference(value), isVocabularyToken(value):
		return false
	case name == trainingName:
		return hasRandomRun(value)
	case name == ambiguousName:
		return len(value) >= wordLength && !isNumeric(value) && !consistsOf(value, lowercase+"_./")
	}
	return true
}

// isPath reports whether a value names the file that holds a secret, and so is no secret itself.
func isPath(value string) bool {
	if strings.Contains(value, "://") || strings.Contains(value, "\n") {
		return false
	}
	if strings.HasPrefix(value, "/") {
		return !isBase64Key(value)
	}
	directory, _, hasDirectory := strings.Cut(value, "/")
	isRelative := hasDirectory && slices.Contains([]string{".", "..", "~"}, directory)
	return isRelative || slices.Contains(fileExtensions, path.Ext(value))
}

// isBase64Key tells a key from a path, since one key in 64 begins with a slash. A key has far more capitals.
func isBase64Key(value string) bool {
	capitals := 0
	for _, b := range []byte(value) {
		if isUpper(b) {
			capitals++
		}
	}
	isBase64 := consistsOf(value, lowercase+uppercase+digits+"+/=")
	return isBase64 && len(value) >= generatedLength && capitals > len(value)/6
}

// isReference reports whether a value is a placeholder, such as $KEY, that a shell or Hydra has yet to expand.
func isReference(value string) bool {
	if strings.HasPrefix(value, "${") || strings.HasPrefix(value, "$(") || strings.HasPrefix(value, "`") {
		return true
	}
	variable, hasDollar := strings.CutPrefix(value, "$")
	return hasDollar && consistsOf(variable, uppercase+digits+"_")
}

// isVocabularyToken recognises a tokenizer's special tokens, such as <|endoftext|> and [PAD], and also our marker.
func isVocabularyToken(value string) bool {
	if strings.HasPrefix(value, "<") && strings.HasSuffix(value, ">") {
		return true
	}
	inBrackets := strings.HasPrefix(value, "[") && strings.HasSuffix(value, "]")
	return inBrackets && consistsOf(value, lowercase+uppercase+"[]_/")
}

// isNumeric is true for numbers, lists of numbers, versions, dates and times.
func isNumeric(value string) bool { return consistsOf(value, digits+" .,:+-_/[]TZ") }

// isPlainWord is true for a word in lower case, with or without a capital at its start.
func isPlainWord(value string) bool {
	return value != "" && isLetter(value[0]) && consistsOf(value[1:], lowercase)
}

// looksGenerated is true for a value that is unlikely to be a word, a number or a piece of source code.
func looksGenerated(value string) bool {
	looksLikeCode := strings.ContainsAny(value, "([{ ")
	return len(value) >= wordLength && strings.ContainsAny(value, digits) && !isNumeric(value) && !looksLikeCode
}

func consistsOf(value, characters string) bool { return strings.Trim(value, characters) == "" }

func isLetter(b byte) bool { return b >= 'a' && b <= 'z' || isUpper(b) }

func isUpper(b byte) bool { return b >= 'A' && b <= 'Z' }

func isAlphanumeric(b byte) bool { return isLetter(b) || b >= '0' && b <= '9' }

// learnValue adds a secret in all the spellings in which a job may print it.
func (r *Redactor) learnValue(value string) {
	value = strings.TrimSpace(value)
	// A search for "test" or "1234" would hit the job's own words and numbers.
	if len(value) < wordLength && (isNumeric(value) || consistsOf(value, lowercase+uppercase)) {
		return
	}
	address, err := url.Parse(value)
	if err == nil && address.Scheme != "" && address.Host != "" {
		r.learnURL(value, address)
		return
	}
	r.Learn(spellings(value)...)
	for line := range strings.Lines(value) {
		r.Learn(strings.TrimSpace(line))
	}
}

// learnURL adds a secret URL, such as a webhook's. The scheme and the host are also in URLs that are no secret.
func (r *Redactor) learnURL(value string, address *url.URL) {
	private := strings.TrimPrefix(address.RequestURI(), "/")
	if len(private) >= wordLength {
		r.Learn(private)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.known.addWhole(value)
}

var (
	// pythonEscapes spells a string as Python's repr does.
	pythonEscapes = strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`, "\t", `\t`, `'`, `\'`)
	// quotedEscapes spells a string as Python's json and Go's %q do.
	quotedEscapes = strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`, "\t", `\t`, `"`, `\"`)
	// shellQuoting is what a shell takes out of a word before the job sees the word.
	shellQuoting = strings.NewReplacer(`\`, "", `"`, "", `'`, "")
)

// spellings returns a value as it is, and as it looks after the usual kinds of quoting and escaping.
func spellings(value string) []string {
	if consistsOf(value, lowercase+uppercase+digits+"_-.") {
		return []string{value}
	}
	words := strings.Fields(value)
	asJSON, _ := json.Marshal(value)
	all := []string{
		value,
		strings.Join(words, " "), // The hook folds the white space of an exception's message.
		strings.Join(words, "_"), // The name of a phase has underscores for white space.
		string(asJSON[1 : len(asJSON)-1]),
		pythonEscapes.Replace(value),
		quotedEscapes.Replace(value),
		shellQuoting.Replace(value),
		url.QueryEscape(value),
		url.PathEscape(value),
	}
	decoded, err := url.PathUnescape(value)
	if err == nil {
		all = append(all, decoded)
	}
	return all
}
