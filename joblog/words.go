package joblog

import "strings"

// This file has the vocabulary by which shape.go recognises a step.

// wordKind says what a word means in a line that may be a step.
type wordKind int

const (
	otherWord wordKind = iota
	// The next four kinds name counters, from the coarsest to the finest. A fraction such as "50/6672" has no name.
	epochWord
	fraction
	batchWord
	stepWord
	// lossWord names a loss, or another figure that only a training has.
	lossWord
	// rateWord names a speed.
	rateWord
	// evaluationWord says that the counters which follow are not those of the training.
	evaluationWord
	// waitingWord belongs to a line that a job prints while it waits or retries.
	waitingWord
)

func (k wordKind) isCounter() bool { return k >= epochWord && k <= stepWord }

// wordKinds has the words in lower case.
var wordKinds = func() map[string]wordKind {
	kinds := map[string]wordKind{}
	for kind, words := range map[wordKind]string{
		epochWord: "epoch epochs ep epo episode episodes round generation tick",
		batchWord: "batch batches minibatch minibatches",
		stepWord: "step steps globalstep timestep timesteps iter iters iteration iterations itr it " +
			"update updates nupdates upd up frames",
		lossWord: "losses cost objf objective nll ce xent elbo ppl perplexity acc accuracy reward rew return " +
			"bleu wer cer mse rmse mae auc psnr score lr gnorm gradnorm",
		rateWord:       "fps wps ups tps sps ips tgs mfu tflops throughput speed",
		evaluationWord: "eval evaluation evaluating evaluate val valid validation validating test testing dev",
		waitingWord: "retry retries retrying retried attempt attempts attempting try trying tries reconnect " +
			"reconnecting wait waiting waited poll polling heartbeat keepalive alive ping watchdog monitor idle " +
			"stuck stalled timeout timed failed failure sleeping backoff pending packet",
	} {
		for word := range strings.FieldsSeq(words) {
			kinds[word] = kind
		}
	}
	return kinds
}()

// maxWordLength is more than the length of any word in wordKinds.
const maxWordLength = 16

func kindOfWord(word string) wordKind {
	const loss = "loss"
	if len(word) >= len(loss) && strings.EqualFold(word[len(word)-len(loss):], loss) { // logloss, CrossEntropyLoss
		return lossWord
	}
	if len(word) > maxWordLength {
		return otherWord
	}
	var lower [maxWordLength]byte
	for i := range len(word) {
		lower[i] = word[i] | 0x20
	}
	return wordKinds[string(lower[:len(word)])]
}

// isWordSeparator reports whether a byte may join two words into one name, as in "global_step", "train/loss" and
// "it/s".
func isWordSeparator(char byte) bool { return char == '_' || char == '/' || char == '-' }

// kindOfName classifies a name, which is one or several words.
func kindOfName(name string) wordKind {
	var previous, last string
	var separator byte
	var lastKind wordKind
	hasLoss := false
	for rest := name; rest != ""; {
		if last != "" {
			separator = rest[0]
			rest = rest[1:]
		}
		previous = last
		last = rest[:lengthWhile(rest, isLetter)]
		rest = rest[len(last):]
		lastKind = kindOfWord(last)
		hasLoss = hasLoss || lastKind == lossWord
	}
	isRatio := previous != "" && (separator == '/' || strings.EqualFold(previous, "per"))
	switch {
	case previous == "":
		return lastKind
	case isRatio && isTimeUnit(last) && isByteUnit(previous):
		return otherWord
	case isRatio && isTimeUnit(last), lastKind.isCounter() && (isTimeUnit(previous) || previous == "per"):
		return rateWord
	case (isTimeUnit(last) || last == "avg") && kindOfWord(previous).isCounter(), strings.Contains(name, "/s/"):
		return rateWord
	case hasLoss && kindOfWord(previous) != waitingWord:
		return lossWord
	case lastKind == waitingWord && separator != '-':
		return otherWord // Trainers report figures such as "data_wait".
	case (last == "idx" || last == "id" || last == "num") && kindOfWord(previous).isCounter():
		return kindOfWord(previous)
	}
	return lastKind
}

func isTimeUnit(word string) bool {
	switch word {
	case "s", "ms", "us", "sec", "Sec", "secs", "second", "seconds", "time", "min":
		return true
	}
	return false
}

func isByteUnit(word string) bool {
	return len(word) <= len("MiB") && (strings.HasSuffix(word, "B") || strings.HasSuffix(word, "b")) || word == "bytes"
}
