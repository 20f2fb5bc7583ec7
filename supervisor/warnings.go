package supervisor

import "stepwatch/record"

// alert gives a warning that calls for a person. The message begins in lower case, and without the word "warning".
func (r *run) alert(kind record.WarningKind, message string) {
	message = "warning: " + message
	r.log.warn(message)
	r.appendEvent(record.Event{Kind: record.Warned, Warning: kind, Message: message})
}
