package record

import (
	"encoding/json"
	"reflect"
	"slices"

	"stepwatch/internal/lazy"
	"stepwatch/internal/secret"
)

// structuralFields are the string fields that programs compare or open, and that never hold the job's text. An entry
// of the form Type.Field applies to that type only. Fields of named string types, such as a cause, are structural
// too. Every other string is redacted, so a new field is redacted by default.
var structuralFields = []string{
	"Host", "Hosts", "Node", "Machine", "MachineID", "Job", "Dir", "Run", "Control", "Trigger", "State", "Wchan",
	"Python", "FS", "GPU", "Device", "PreviousDevice", "UUID", "Bus", "Instance", "Check", "Finding.Reason",
	"Fault.Reason", "Call.Name", "GPU.Name", "NodeLook.Name", "NodeEnding.Name", "Operation.Group",
	"Run.Log", "Run.ShortPath", "Run.Nodes", "Event.Nodes", "SlurmJob.ID", "SlurmJob.RawID", "SlurmJob.NodeList",
}

// Redacted returns a deep copy of a value, such as an incident or an event, without the secrets in its text.
// Times, numbers, map keys and structural fields stay as they are.
func Redacted[T any](value T) T { return redactedBy(secret.ForThisProcess(), value) }

func redactedBy[T any](redactor *secret.Redactor, value T) T {
	rewriter{text: redactor.Redact, command: redactor.RedactCommand}.rewrite(reflect.ValueOf(&value).Elem())
	return value
}

// SecretsIn returns the pieces of this process's secrets that are in a value's text. An agent sends them along
// with the value, since its leader may have another environment and could not recognise them.
func SecretsIn[T any](value T) []string {
	var pieces []string
	collect := func(text string) string {
		pieces = append(pieces, secret.ForThisProcess().KnownIn(text)...)
		return text
	}
	rewriter{text: collect}.rewrite(reflect.ValueOf(&value).Elem())
	slices.Sort(pieces)
	return slices.Compact(pieces)
}

// rewriter replaces the text in a value. It copies whatever the value points to, which others may be reading.
type rewriter struct {
	text func(string) string
	// command is for a field named Command. If command is nil, the words are ordinary text.
	command func([]string) []string
}

func (r rewriter) rewrite(value reflect.Value) {
	switch value.Kind() {
	case reflect.String:
		if value.Type() == reflect.TypeFor[string]() {
			value.SetString(r.text(value.String()))
		}
	case reflect.Struct:
		r.rewriteFields(value)
	case reflect.Pointer:
		if !value.IsNil() {
			value.Set(r.rewrittenCopy(value.Elem()).Addr())
		}
	case reflect.Slice:
		if value.Len() > 0 {
			elements := reflect.MakeSlice(value.Type(), value.Len(), value.Len())
			reflect.Copy(elements, value)
			for i := range elements.Len() {
				r.rewrite(elements.Index(i))
			}
			value.Set(elements)
		}
	case reflect.Map:
		if value.Len() > 0 {
			entries := reflect.MakeMapWithSize(value.Type(), value.Len())
			for key, element := range value.Seq2() {
				entries.SetMapIndex(key, r.rewrittenCopy(element))
			}
			value.Set(entries)
		}
	default:
	}
}

func (r rewriter) rewrittenCopy(value reflect.Value) reflect.Value {
	duplicate := reflect.New(value.Type()).Elem()
	duplicate.Set(value)
	r.rewrite(duplicate)
	return duplicate
}

func (r rewriter) rewriteFields(value reflect.Value) {
	for _, i := range textFields(value.Type()) {
		field := value.Field(i)
		isCommand := field.Type() == reflect.TypeFor[[]string]() && value.Type().Field(i).Name == "Command"
		if isCommand && r.command != nil {
			field.Set(reflect.ValueOf(r.command(field.Interface().([]string))))
		} else {
			r.rewrite(field)
		}
	}
}

// textFields returns the numbers of a struct's fields that may hold the job's text.
var textFields = lazy.Memo(func(structure reflect.Type) []int {
	var numbers []int
	for i := range structure.NumField() {
		field := structure.Field(i)
		isText := field.Type == reflect.TypeFor[string]() || field.Type == reflect.TypeFor[[]string]()
		qualifiedName := structure.Name() + "." + field.Name
		listed := slices.Contains(structuralFields, field.Name) || slices.Contains(structuralFields, qualifiedName)
		isSteps := field.Type == reflect.TypeFor[[]StepAt]() // These are many, and only numbers.
		if field.IsExported() && !isSteps && (!isText || !listed) {
			numbers = append(numbers, i)
		}
	}
	return numbers
})

// RedactedIncidentJSON takes an incident that another node has written as JSON, and removes the secrets that only
// this process knows.
func RedactedIncidentJSON(document []byte) []byte {
	var incident Incident
	_ = json.Unmarshal(document, &incident) // Both nodes run the same version.
	redacted, _ := json.Marshal(Redacted(incident))
	return redacted
}
