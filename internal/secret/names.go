package secret

import (
	"slices"
	"strings"
)

// nameClass is what the name of a variable or an option says about its value. The classes are ordered
// from the least suspicious to the most.
type nameClass int

const (
	// An ordinaryName holds no secret.
	ordinaryName nameClass = iota
	// A trainingName, such as --input-key or --pad-token, holds a secret only if the value is long and looks generated.
	trainingName
	// An ambiguousName, such as CACHE_KEY, leaves the decision to the look of the value.
	ambiguousName
	// A secretName, such as HF_TOKEN, holds a secret unless the value is plainly a switch, a path or a placeholder.
	secretName
)

var (
	// secretEndings mark a word as the name of a secret. They also match at the end of a word, as in PGPASSWORD.
	secretEndings = []string{
		"token", "secret", "secrets", "password", "passwords", "passwd", "passphrase", "credential", "credentials",
		"webhook", "apikey", "accesskey", "privatekey", "secretkey", "authkey", "authorization", "jwt", "sshpass",
	}
	// secretParts make a name ambiguous where its words are run together, as in SECRETVALUE.
	secretParts = []string{"token", "secret", "passw", "credential", "webhook", "apikey"}
	// tokenizerWords contain "token", but are about the tokens of a text.
	tokenizerWords = []string{"tokeniz", "tokenis", "tokens", "tiktoken", "tokenwise"}
	// ambiguousWords name a secret if one of the secretQualifiers comes before them, and otherwise may name one.
	ambiguousWords = []string{
		"key", "keys", "pass", "pwd", "pw", "auth", "pat", "creds", "cookie", "sig", "signature",
	}
	secretQualifiers = []string{
		"api", "access", "private", "secret", "auth", "license", "encryption", "signing", "master", "account",
		"client", "app", "ssh", "basic", "db", "mysql", "redis", "smtp", "proxy", "hf", "hub", "wandb", "openai",
		"github",
	}
	// trainingWords, anywhere before "token" or "key", show that the name is about a vocabulary or a data set.
	trainingWords = []string{
		"pad", "padding", "eos", "bos", "unk", "sep", "cls", "mask", "eod", "eot", "eop", "sos", "blank", "stop",
		"start", "end", "special", "image", "img", "video", "audio", "vision", "placeholder", "initializer",
		"modifier", "trigger", "think", "prefix", "suffix", "fim", "per", "max", "min", "num", "next", "first",
		"last", "text", "input", "output", "label", "target", "prompt", "response", "json", "jsonl", "sort", "metric",
		"column", "chosen", "rejected",
	}
	// settingWords, at the end of a name, show that the value only says where a secret is or how the secret is used.
	settingWords = []string{
		"file", "path", "dir", "name", "type", "mode", "env", "var", "url", "uri", "endpoint", "host", "port", "sock",
		"header", "helper", "limit", "count", "length", "len", "size", "budget", "policy", "strategy", "pattern",
		"format", "expiry", "expiration", "ttl",
	}
	// switchWords, at the start of a name, show that the option may take no value, as in --use-auth-token.
	switchWords = []string{"use", "no", "ask", "with", "without", "enable", "disable", "skip", "add", "require"}
)

// classify judges a name by its words, so that TOKENIZER_NAME and --max-tokens are not taken for HF_TOKEN.
func classify(name string) nameClass {
	words := splitWords(name)
	// Hydra puts config groups before a name. In "data.image.token", the groups data and image say nothing about the
	// kind of token.
	ownWords := splitWords(name[strings.LastIndexByte(name, '.')+1:])
	firstOwn := len(words) - len(ownWords)
	class := ordinaryName
	for i := firstOwn; i < len(words); i++ {
		class = max(class, classifyWord(words, i, firstOwn))
	}
	if class == secretName && slices.Contains(switchWords, ownWords[0]) {
		return ambiguousName
	}
	return class
}

// classifyWord returns the class that words[i] gives the name. The words before firstOwn are Hydra's config groups.
func classifyWord(words []string, i, firstOwn int) nameClass {
	word := words[i]
	qualified := i > 0 && slices.Contains(secretQualifiers, words[i-1])
	var class nameClass
	switch {
	case qualified && (word == "tokens" || slices.Contains(ambiguousWords, word)):
		class = secretName
	case anyMatches(tokenizerWords, word, strings.Contains):
		return ordinaryName
	case anyMatches(secretEndings, word, strings.HasSuffix):
		class = secretName
	case slices.Contains(ambiguousWords, word), anyMatches(secretParts, word, strings.Contains):
		class = ambiguousName
	default:
		return ordinaryName
	}

	isTrainingWord := func(before string) bool { return slices.Contains(trainingWords, before) }
	aboutTraining := slices.ContainsFunc(words[firstOwn:i], isTrainingWord)
	last := words[len(words)-1]
	namesSecretURL := last == "url" && (word == "webhook" || word == "secret")
	switch {
	case aboutTraining && !qualified && slices.Contains([]string{"key", "keys", "token"}, word):
		return trainingName
	case i == len(words)-1, namesSecretURL:
		return class
	case slices.Contains(settingWords, last):
		return ordinaryName
	}
	return ambiguousName
}

func anyMatches(parts []string, word string, matches func(word, part string) bool) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return matches(word, part) })
}

// splitWords returns the words of a name in lower case. It splits at digits, punctuation and camel case.
func splitWords(name string) []string {
	var words []string
	start := 0
	for i := 0; i <= len(name); i++ {
		letter := i < len(name) && isLetter(name[i])
		newWord := letter && i > start && isUpper(name[i]) && !isUpper(name[i-1])
		if letter && !newWord {
			continue
		}
		if i > start {
			words = append(words, strings.ToLower(name[start:i]))
		}
		start = i + 1
		if newWord {
			start = i
		}
	}
	return words
}
