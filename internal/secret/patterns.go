package secret

import "strings"

// generatedLength is the least length of a token that has no name to show what it is.
const generatedLength = 20

// urlPasswords finds the password in scheme://user:password@host, and the token in scheme://token@host. In a
// command the scheme may be missing.
func urlPasswords(text string, kind textKind) []span {
	if !strings.Contains(text, "@") {
		return nil
	}
	var spans []span
	for start := 0; start < len(text); start++ {
		length := strings.IndexAny(text[start:], whitespace+`"'<>`)
		if length < 0 {
			length = len(text) - start
		}
		for _, found := range passwordsInWord(text[start:start+length], kind) {
			spans = append(spans, span{start + found.start, start + found.end})
		}
		start += length
	}
	return spans
}

// passwordsInWord finds the passwords in one word, which may hold several URLs.
func passwordsInWord(word string, kind textKind) []span {
	const schemeEnd = "://"
	var spans []span
	schemes := occurrences(word, schemeEnd)
	for i, position := range schemes {
		end := len(word)
		if i+1 < len(schemes) {
			end = schemes[i+1]
		}
		start := position + len(schemeEnd)
		found, exists := passwordIn(word[start:end], true)
		if exists {
			spans = append(spans, span{start + found.start, start + found.end})
		}
	}
	if len(schemes) == 0 && kind == commandText {
		beforeColon, _, _ := strings.Cut(word, ":")
		start := strings.LastIndexByte(beforeColon, '=') + 1
		found, exists := passwordIn(word[start:], false)
		if exists {
			spans = append(spans, span{start + found.start, start + found.end})
		}
	}
	return spans
}

// passwordIn examines the part of a URL that follows the scheme. People leave slashes and at signs in passwords
// unescaped, so net/url would miss or refuse those.
func passwordIn(address string, hasScheme bool) (found span, exists bool) {
	at := strings.IndexByte(address, '@')
	if at < 0 {
		return span{}, false
	}
	afterAt, _, _ := strings.Cut(address[at:], "/")
	at += strings.LastIndexByte(afterAt, '@')
	host := address[at+1 : endOfName(address, at+1)]
	user, password, hasPassword := strings.Cut(address[:at], ":")
	port, _, hasPath := strings.Cut(password, "/")
	switch {
	case strings.ContainsAny(user, "/[?"), host == "sha256": // The at sign is in a path, or before an image's digest.
		return span{}, false
	case !hasPassword:
		return span{0, at}, hasScheme && isName(user) && hasRandomRun(user)
	case hasPath && consistsOf(port, digits), isReference(password):
		return span{}, false
	case !hasScheme && (user == "" || consistsOf(host, digits)): // This is more likely a metric, as in "val:recall@10".
		return span{}, false
	case password == "" || password == "x-oauth-basic": // The user's name is the token.
		return span{0, len(user)}, len(user) >= generatedLength
	}
	return span{len(user) + 1, at}, true
}

// curlPassword finds the password in the value of an option, if that is curl's --user USER:PASSWORD. The same option
// means other things to Python and Docker, so curl must be among the words before it.
func curlPassword(before, option, value string) (found span, exists bool) {
	isUserOption := option == "-u" || option == "--user"
	if !isUserOption || !strings.Contains(before, "curl ") {
		return span{}, false
	}
	user, password, _ := strings.Cut(value, ":")
	return span{len(user) + 1, len(value)}, password != "" && !isReference(password)
}

// tokenPrefixes begin the tokens of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, and NVIDIA.
var tokenPrefixes = []string{
	"hf_", "ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "sk-", "xoxb-", "xoxp-", "nvapi-",
}

// wordsBeforeTokens come right before a token, and are no secret themselves.
var wordsBeforeTokens = []string{
	"Bearer ", "wandb login ", "wandb login --relogin ", "hooks.slack.com/services/", "discord.com/api/webhooks/",
}

// prefixedTokens finds the tokens that show by their beginning, or by the words before them, what they are.
func prefixedTokens(text string) []span {
	if len(text) < generatedLength {
		return nil
	}
	var spans []span
	for _, prefix := range tokenPrefixes {
		end := 0
		for _, start := range occurrences(text, prefix) {
			insideWord := start > 0 && isAlphanumeric(text[start-1])
			if start < end || insideWord {
				continue
			}
			end = skip(text, start, lowercase+uppercase+digits+"_-")
			// Ordinary names also begin with these two prefixes, so there the length alone is not enough.
			alsoInNames := prefix == "hf_" || prefix == "sk-"
			longEnough := end-start >= len(prefix)+generatedLength
			if hasRandomRun(text[start:end]) || (longEnough && !alsoInNames) {
				spans = append(spans, span{start, end})
			}
		}
	}
	for _, words := range wordsBeforeTokens {
		end := 0
		for _, position := range occurrences(text, words) {
			if position < end {
				continue
			}
			start := position + len(words)
			end = skip(text, start, lowercase+uppercase+digits+"_-.+/=~")
			if looksGenerated(text[start:end]) {
				spans = append(spans, span{start, end})
			}
		}
	}
	return spans
}

// hasRandomRun reports whether a word has a long stretch that is not all lower case, and has no dash or underscore.
// That tells a token from a name such as hf_hub_download or hf_Llama-3-8B-Instruct.
func hasRandomRun(word string) bool {
	for run := range strings.FieldsFuncSeq(word, func(r rune) bool { return r == '_' || r == '-' }) {
		if len(run) >= generatedLength && !consistsOf(run, lowercase) {
			return true
		}
	}
	return false
}
