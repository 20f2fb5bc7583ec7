package record

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"stepwatch/diagnose"
	"stepwatch/internal/lazy"
	"stepwatch/internal/secret"
)

// redactionRepairer reads JSON in which the first release may have overwritten structure. That release replaced the
// values of variables such as CACHE_KEY=2026-12-25 wherever they occurred, also in times, keys and the names of
// events. Only such structure is restored. Markers in text stay, since they may hide a real secret.
type redactionRepairer struct {
	// path is the log or the single file that is being read.
	path string
	// reference supplies the digits that the damaged times lack. It is chosen once, since they all lack the same
	// digits.
	reference time.Time
	// source says where the reference comes from. It is empty if no time has needed repair.
	source string
}

// shortestOldSecret is the least number of bytes that a marker of the first release hides.
const shortestOldSecret = 8

var (
	timeKeys = []string{"time", "expires"}
	// The first release spared single words in lower case, so it can have damaged only these keys and causes.
	damageableKeys   = []string{"exit_code", "silent_ranks", "quiet_seconds", "action_in_seconds"}
	damageableCauses = []diagnose.Cause{
		diagnose.RankStuck, diagnose.CollectiveMismatch, diagnose.CollectiveHang, diagnose.DeviceHang,
		diagnose.GPUFault, diagnose.RankDied, diagnose.ExitHang, diagnose.InputWait, diagnose.OutputBlocked,
		diagnose.NodeLost,
	}
	// brokenEscape matches where a secret began in the middle of an escape sequence such as \n or \u003c.
	brokenEscape = lazy.Compile(`([^\\](?:\\\\)*)\\(?:u[0-9a-f]{0,3})?\[redacted\]`)
)

// decode is json.Unmarshal with repairs. value points to a struct.
func (r *redactionRepairer) decode(data []byte, value any) error {
	if !bytes.Contains(data, []byte(secret.Marker)) {
		return json.Unmarshal(data, value)
	}
	var object map[string]json.RawMessage
	err := json.Unmarshal(brokenEscape().ReplaceAll(data, []byte("${1}"+secret.Marker)), &object)
	if err != nil {
		return err
	}
	restoreKeys(object, reflect.TypeOf(value).Elem())
	restoreNames(object)
	for _, key := range timeKeys {
		damaged, isDamaged := damagedString(object[key])
		if isDamaged {
			object[key], _ = json.Marshal(r.restoreTime(damaged))
		}
	}
	repaired, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return json.Unmarshal(repaired, value)
}

// damagedString returns a JSON string that has a marker in it.
func damagedString(raw json.RawMessage) (text string, isDamaged bool) {
	err := json.Unmarshal(raw, &text)
	return text, err == nil && strings.Contains(text, secret.Marker)
}

// couldBe reports whether the marker in a damaged word can hide the rest of the original.
func couldBe(damaged, original string) bool {
	before, after, isDamaged := strings.Cut(damaged, secret.Marker)
	hidden := len(original) - len(before) - len(after)
	restMatches := strings.HasPrefix(original, before) && strings.HasSuffix(original, after)
	return isDamaged && hidden >= shortestOldSecret && restMatches
}

// restoreKeys copies the value of each damaged key to the first of damageableKeys that matches the damaged key, is
// missing from the object, and has a field that accepts the value.
func restoreKeys(object map[string]json.RawMessage, target reflect.Type) {
	for damaged, value := range object {
		for _, key := range damageableKeys {
			if couldBe(damaged, key) && object[key] == nil && accepts(target, key, value) {
				object[key] = value
				break
			}
		}
	}
}

func accepts(target reflect.Type, key string, value json.RawMessage) bool {
	trial, _ := json.Marshal(map[string]json.RawMessage{key: value})
	decoder := json.NewDecoder(bytes.NewReader(trial))
	decoder.DisallowUnknownFields()
	return decoder.Decode(reflect.New(target).Interface()) == nil
}

// restoreNames restores the kind of an event, and the trigger and the cause of an incident.
func restoreNames(object map[string]json.RawMessage) {
	kind, isDamaged := damagedString(object["event"])
	if isDamaged {
		object["event"], _ = json.Marshal(kindOf(object, kind))
	}
	_, isDamaged = damagedString(object["trigger"])
	if isDamaged {
		object["trigger"] = json.RawMessage(`"silent-rank"`) // Every other trigger is a single word.
	}
	cause, _ := damagedString(object["cause"])
	candidates := slices.DeleteFunc(slices.Clone(damageableCauses), func(c diagnose.Cause) bool {
		return !couldBe(cause, string(c))
	})
	if len(candidates) == 1 {
		object["cause"], _ = json.Marshal(candidates[0])
	}
}

// kindOf infers a damaged event kind from the event's other keys. Only kinds with a dash in their names can be damaged.
func kindOf(event map[string]json.RawMessage, damaged string) Kind {
	switch {
	case event["command"] != nil:
		return RunStarted
	case event["attempt"] == nil:
		return RunEnded
	case event["pid"] != nil, event["control"] != nil:
		return AttemptStarted
	case event["exit_code"] == nil && event["step"] != nil && couldBe(damaged, string(FirstStep)):
		return FirstStep
	}
	return AttemptEnded
}

// restoreTime returns the zero time if the damage is beyond repair.
func (r *redactionRepairer) restoreTime(damaged string) time.Time {
	if r.source == "" {
		r.chooseReference(damaged)
	}
	return completeTime(damaged, r.reference)
}

// chooseReference takes the day on which a damaged time lies closest to a time that is known.
func (r *redactionRepairer) chooseReference(damaged string) {
	known, neighbour, source := r.knownTime(damaged)
	distance := func(day time.Time) time.Duration { return completeTime(neighbour, day).Sub(known).Abs() }
	r.source = source
	r.reference = known
	for _, day := range []time.Time{known.AddDate(0, 0, -1), known.AddDate(0, 0, 1)} {
		if distance(day) < distance(r.reference) {
			r.reference = day
		}
	}
}

var (
	storedTime = lazy.Compile(`"time": ?"([^"]*)"`)
	// timeInName matches the start of the name of a run's default folder, and of a file of the node list.
	timeInName = lazy.Compile(`^\d{8}-\d{6}`)
)

// knownTime returns the best evidence of when the file was written, and the damaged time that is nearest to it.
func (r *redactionRepairer) knownTime(damaged string) (known time.Time, neighbour, source string) {
	data, _ := os.ReadFile(r.path)
	var stamps []string
	for _, match := range storedTime().FindAllSubmatch(data, -1) {
		stamps = append(stamps, string(match[1]))
	}
	isDamaged := func(stamp string) bool { return strings.Contains(stamp, secret.Marker) }
	first := damaged
	last := damaged
	for i, stamp := range stamps {
		if !isDamaged(stamp) {
			continue
		}
		last = stamp
		for _, adjacent := range stamps[max(i-1, 0):min(i+2, len(stamps))] {
			if known.UnmarshalText([]byte(adjacent)) == nil {
				return known, stamp, "the undamaged times"
			}
		}
	}

	known, err := time.Parse(timeInNameLayout, timeInName().FindString(filepath.Base(r.path)))
	if err == nil {
		return known, first, "the file's name"
	}
	folderName := filepath.Base(filepath.Dir(r.path))
	known, err = time.ParseInLocation(timeInNameLayout, timeInName().FindString(folderName), zoneOf(first))
	if err == nil {
		return known, first, "the folder's name"
	}
	info, err := os.Stat(r.path)
	if err != nil {
		return time.Now(), last, "the present time"
	}
	return info.ModTime(), last, "the time of the file's last change"
}

// zoneOf returns the zone at the end of a time in RFC 3339.
func zoneOf(stamp string) *time.Location {
	const layout = "-07:00"
	parsed, err := time.Parse(layout, stamp[max(len(stamp)-len(layout), 0):])
	if err != nil {
		return time.UTC
	}
	_, offset := parsed.Zone()
	return time.FixedZone("", offset)
}

// completeTime fills the gap in a damaged time with the digits that the reference has in the same place.
func completeTime(damaged string, reference time.Time) time.Time {
	before, _, _ := strings.Cut(damaged, secret.Marker)
	after := damaged[strings.LastIndex(damaged, secret.Marker)+len(secret.Marker):]
	digits := reference.In(zoneOf(damaged)).Format("2006-01-02T15:04:05.000000000Z07:00")
	for end := len(before) + shortestOldSecret; end <= len(digits); end++ {
		candidate := before + digits[len(before):end] + after
		completed, err := time.Parse(time.RFC3339, candidate)
		// Parse also takes an hour of one digit, which would shift the rest.
		if err == nil && strings.HasPrefix(candidate, completed.Format("2006-01-02T15:04:05")) {
			return completed
		}
	}
	return time.Time{}
}
