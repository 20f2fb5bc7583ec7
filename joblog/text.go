package joblog

import (
	"strings"
)

// This file has the helpers that scan text. They work on bytes, since they run on every line of output.

// lettersOf keeps the ASCII letters of a text, and so drops the times, percentages and bars that change between lines.
func lettersOf(text string) string {
	letters := make([]byte, 0, 64)
	for _, char := range []byte(text) {
		if isLetter(char) {
			letters = append(letters, char)
		}
	}
	return string(letters)
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(text, prefix) {
			return true
		}
	}
	return false
}

func isDigit(char byte) bool  { return char >= '0' && char <= '9' }
func isUpper(char byte) bool  { return char >= 'A' && char <= 'Z' }
func isLetter(char byte) bool { return isUpper(char) || char >= 'a' && char <= 'z' }

// lengthWhile returns how many bytes at the start of a text pass a test.
func lengthWhile(text string, test func(byte) bool) int {
	length := 0
	for length < len(text) && test(text[length]) {
		length++
	}
	return length
}

// firstBytes returns the start of a text, or all of it if it is no longer.
func firstBytes(text string, count int) string { return text[:min(len(text), count)] }
