package secret

import (
	"slices"
	"strings"
)

// textKind says how readily a name in a text marks the value behind it as a secret.
type textKind int

const (
	// In commandText a name is followed by its value.
	commandText textKind = iota
	// freeText also has prose and source code, such as "token=args.token", so the value must look generated too.
	freeText
)

const (
	whitespace = " \t\r\n"
	// escapedQuote is how a shell script writes a single quote within single quotes.
	escapedQuote = `'\''`
	// nearbyWords is how many words before an argument are searched for the name of a program, such as curl.
	nearbyWords = 8
)

// scan finds the secrets that can be recognised without knowing their values.
func scan(text string, kind textKind) []span {
	return slices.Concat(namedValues(text, kind), urlPasswords(text, kind), prefixedTokens(text))
}

// scanArgument finds the secrets in command[i].
func scanArgument(command []string, i int) []span {
	word := command[i]
	spans := scan(word, commandText)
	previous := ""
	if i > 0 {
		previous = command[i-1]
	}
	if isOption(previous) && !looksLikeOption(word) && isSecret(classify(previous), word) {
		return append(spans, span{0, len(word)})
	}
	before := strings.Join(command[max(i-nearbyWords, 0):i], " ") + " "
	if strings.HasSuffix(before, "wandb login ") && looksGenerated(word) {
		return append(spans, span{0, len(word)})
	}
	password, isCurlUser := curlPassword(before, previous, word)
	if isCurlUser {
		return append(spans, password)
	}
	// Unless the word is a script, the shell has already split and unquoted it, so the value runs to the end of
	// the word.
	name, value, assigns := strings.Cut(word, "=")
	isScript := isOption(previous) && strings.HasSuffix(previous, "c") && !strings.HasPrefix(previous, "--")
	if assigns && !isScript && isName(strings.TrimLeft(name, "+")) && isSecret(classify(name), value) {
		return append(spans, span{len(name) + 1, len(word)})
	}
	return spans
}

func isNameByte(b byte) bool { return isAlphanumeric(b) || b == '_' || b == '-' || b == '.' }

func isName(word string) bool { return endOfName(word, 0) == len(word) }

func isOption(word string) bool { return strings.HasPrefix(word, "-") && isName(word) }

// looksLikeOption tells the next option from a key that happens to begin with a dash.
func looksLikeOption(word string) bool {
	looksLikeKey := len(word) >= 2*wordLength && looksGenerated(word)
	return strings.HasPrefix(word, "--") || (strings.HasPrefix(word, "-") && !looksLikeKey)
}

func endOfName(text string, start int) int {
	for start < len(text) && isNameByte(text[start]) {
		start++
	}
	return start
}

// skip returns the first position from start on whose byte is not one of some characters.
func skip(text string, start int, characters string) int {
	for start < len(text) && strings.IndexByte(characters, text[start]) >= 0 {
		start++
	}
	return start
}

// namedValues finds the values in NAME=VALUE, "NAME": "VALUE" and --NAME VALUE.
func namedValues(text string, kind textKind) []span {
	var spans []span
	for start := 0; start < len(text); start++ {
		if !isNameByte(text[start]) {
			continue
		}
		nameStart := start
		name := text[start:endOfName(text, start)]
		start += len(name)
		valueStart, hasValue := startOfValue(text, start, isOption(name))
		if !hasValue {
			continue
		}
		if name == "-u" || name == "--user" {
			user := valueAt(text, valueStart, kind)
			password, isCurlUser := curlPassword(text[:nameStart], name, user.textIn(text))
			if isCurlUser {
				spans = append(spans, span{user.start + password.start, user.end})
			}
		}
		class := classify(name)
		if class == ordinaryName || (kind == freeText && class != secretName) {
			continue
		}
		found := valueAt(text, valueStart, kind)
		quoteBeforeName := nameStart > 0 && strings.IndexByte(`"'`, text[nameStart-1]) >= 0
		if isOption(name) && text[start] == '=' && quoteBeforeName {
			found = quotedValue(text, valueStart, text[nameStart-1:nameStart]) // The quotes are around the option too.
		}
		value := found.textIn(text)
		if isSecret(class, value) && (kind == commandText || looksGenerated(value)) {
			spans = append(spans, found)
			start = found.end - 1
		} else if len(value) > SliceMargin {
			start = found.end - 1 // To read a long value again for each name in it would take quadratic time.
		}
	}
	return spans
}

// authorizationSchemes come between the name of an HTTP header and its secret.
var authorizationSchemes = []string{"Bearer ", "Basic ", "Token ", "bearer ", "token "}

// startOfValue returns where the value begins, if one follows the name that ends at nameEnd.
func startOfValue(text string, nameEnd int, option bool) (start int, found bool) {
	afterQuotes := skip(text, nameEnd, `\"'`)
	separator := skip(text, afterQuotes, " ")
	switch {
	case separator == len(text):
		return 0, false
	case text[separator] == '=' && separator == afterQuotes:
		return separator + 1, true // In "TOKEN= python train.py" the value is empty.
	case text[separator] == '=', text[separator] == ':':
		start = skip(text, separator+1, " ")
		for _, scheme := range authorizationSchemes {
			if strings.HasPrefix(text[start:], scheme) {
				start += len(scheme)
			}
		}
		return start, true
	case option:
		// A comma follows the option where Python prints a command as a list.
		start = skip(text, afterQuotes, ", \t")
		if strings.HasPrefix(text[start:], "\\\n") {
			start = skip(text, start+1, whitespace)
		}
		next := text[start:endOfName(text, start)]
		nextIsQuotedOption := strings.HasPrefix(text[skip(text, start, `"'`):], "--")
		return start, start > afterQuotes && !looksLikeOption(next) && !nextIsQuotedOption
	}
	return 0, false
}

// valueAt returns the value that begins at start, without its quotes.
func valueAt(text string, start int, kind textKind) span {
	for _, quote := range []string{escapedQuote, `'"'"'`, `\"`, `"`, `'`} {
		if strings.HasPrefix(text[start:], quote) {
			return quotedValue(text, start+len(quote), quote)
		}
	}
	if strings.HasPrefix(text[start:], Marker) {
		return span{start, start + len(Marker)}
	}
	terminators := whitespace + ";&|"
	if !strings.HasPrefix(text[start:], "<") {
		terminators += "<>"
	}
	if kind == freeText {
		terminators += `,"'`
	}
	end := start
	for end < len(text) && strings.IndexByte(terminators, text[end]) < 0 && !startsNextItem(text[end:]) {
		if text[end] == '\\' && kind == commandText {
			end++
		}
		end++
	}
	// Closing quotes and brackets belong to the text around the value, unless the value has opened them.
	value := text[start:min(end, len(text))]
	if !strings.ContainsAny(value, "([{") {
		value = strings.TrimRight(value, whitespace+`\"',)]}`)
	}
	return span{start, start + len(value)}
}

// startsNextItem recognises the comma in a list such as Slurm's --export=HF_TOKEN=abc,SEED=1, or in compact JSON.
func startsNextItem(text string) bool {
	if text[0] != ',' {
		return false
	}
	nameEnd := endOfName(text, 1)
	return strings.HasPrefix(text[1:], `"`) || (nameEnd > 1 && strings.HasPrefix(text[nameEnd:], "="))
}

// quotedValue returns the value from start up to its closing quote, or up to the end of the text if there is none.
func quotedValue(text string, start int, quote string) span {
	end := start
	for end < len(text) {
		rest := text[end:]
		switch {
		case quote == "'" && strings.HasPrefix(rest, escapedQuote):
			end += len(escapedQuote)
		case quote == `"` && rest[0] == '\\':
			end += 2
		case strings.HasPrefix(rest, quote):
			return span{start, end}
		default:
			end++
		}
	}
	return span{start, len(text)}
}
