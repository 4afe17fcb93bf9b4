package main

import (
	"cmp"
	"slices"
	"strconv"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

// entryJSON is a key under --json.
type entryJSON struct {
	Scope      string            `json:"scope"`
	Method     string            `json:"method"`
	Key        string            `json:"key"`
	Step       string            `json:"step,omitempty"`
	ID         string            `json:"id"`
	State      idempotency.State `json:"state"`
	ExpiresIn  float64           `json:"expires_in_seconds"`
	Attempt    int               `json:"attempt,omitempty"`
	Started    string            `json:"started,omitempty"`
	Host       string            `json:"host,omitempty"`
	UnknownFor float64           `json:"unknown_for_seconds,omitempty"`
	Cause      string            `json:"cause,omitempty"`
	ResultType string            `json:"result_type,omitempty"`
	// Needs is who is to settle an unknown key.
	Needs string `json:"needs,omitempty"`
	// Resuming says that servers will try the call again, and GaveUp that they wait for an operator.
	Resuming bool `json:"resuming,omitempty"`
	GaveUp   bool `json:"gave_up,omitempty"`
	Resumes  int  `json:"resumes,omitempty"`
	// Undoing is the error that becomes the answer once the call's steps are undone.
	Undoing      *answerJSON `json:"undoing,omitempty"`
	StepsExpired bool        `json:"steps_expired,omitempty"`
	StepsMissed  bool        `json:"steps_missed,omitempty"`
	// Failed says that a done key's answer is an error.
	Failed bool `json:"failed,omitempty"`
	// Cancelled says that the error is KEY_CANCELLED.
	Cancelled bool `json:"cancelled,omitempty"`
	// Error is that answer, or what an unknown key's handler returned.
	Error *answerJSON `json:"error,omitempty"`
	Steps []entryJSON `json:"steps,omitempty"`
}

func newEntryJSON(e idempotency.Entry) entryJSON {
	j := entryJSON{
		Scope: text(e.Scope), Method: formatMethod(e.Method, text), Key: text(e.Key), Step: text(e.Step), ID: e.ID, State: e.State,
		ExpiresIn: e.ExpiresIn.Seconds(), Attempt: e.Attempt, Host: text(e.Host), UnknownFor: e.UnknownFor.Seconds(),
		ResultType: oneLine(e.ResultType), Failed: hasFailed(e), Cancelled: e.Cancelled(),
		Resuming: isResuming(e), GaveUp: e.GaveUp, Resumes: e.Resumes, StepsExpired: e.StepsExpired, StepsMissed: e.StepsMissed,
	}
	if e.State == idempotency.StateUnknown {
		j.Needs = needs(e)
	}
	if e.Undoing != nil {
		j.Undoing = new(describeStatus(e.Undoing))
	}
	if !e.Started.IsZero() {
		j.Started = timestamp(e.Started)
	}
	if e.State == idempotency.StateUnknown || j.Failed {
		j.Cause, j.Error = text(string(e.Cause)), describeError(e)
	}
	for _, step := range e.Steps {
		j.Steps = append(j.Steps, newEntryJSON(step))
	}
	return j
}

func hasFailed(e idempotency.Entry) bool { return e.State == idempotency.StateDone && e.Status != nil }

func isResuming(e idempotency.Entry) bool { return e.Resumable && !e.GaveUp }

func needs(e idempotency.Entry) string {
	if isResuming(e) {
		return "server"
	}
	return "operator"
}

// stateWord tells a key whose answer is an error from one that succeeded.
func stateWord(e idempotency.Entry) string {
	switch {
	case e.Cancelled():
		return "cancelled"
	case hasFailed(e):
		return "failed"
	default:
		return string(e.State)
	}
}

const whyUnread = "encrypted, or too large to keep"

// errorIsUnread reports whether an unknown key's handler returned an error that e lacks.
func errorIsUnread(e idempotency.Entry) bool {
	return e.Status == nil &&
		(e.Cause == idempotency.CauseError || e.Cause == idempotency.CauseDoubt || e.Cause == idempotency.CauseCancelled)
}

// describeError returns nil if the key's handler returned no error.
func describeError(e idempotency.Entry) *answerJSON {
	switch {
	case e.Status != nil:
		return new(describeStatus(e.Status))
	case errorIsUnread(e):
		return &answerJSON{Problem: whyUnread + "; give the servers' keys in --key-file or IDEMCTL_KEYS"}
	default:
		return nil
	}
}

// errorText is not yet safe to print.
func errorText(st *status.Status) string { return st.Code().String() + ": " + st.Message() }

func entryRows(e idempotency.Entry) [][]string {
	// A done key that is found by its ID has no names.
	rows := slices.DeleteFunc([][]string{
		{"scope", word(e.Scope)}, {"method", formatMethod(e.Method, word)}, {"key", word(e.Key)}, {"step", word(e.Step)},
		{"id", e.ID}, {"state", stateWord(e)},
	}, func(row []string) bool { return row[1] == "" })
	if !e.Started.IsZero() {
		rows = append(rows, []string{"started", timestamp(e.Started)}, []string{"host", word(e.Host)},
			[]string{"attempt", strconv.Itoa(e.Attempt)})
	}
	if e.State == idempotency.StateUnknown {
		rows = append(rows, []string{"unknown for", roughly(e.UnknownFor)}, []string{"cause", word(string(e.Cause))})
		if failure := describeError(e); failure != nil {
			for _, row := range failure.textRows() {
				rows = append(rows, []string{"error " + row[0], row[1]})
			}
		}
	}
	if e.Resumable {
		resuming := "yes, by the servers"
		if e.GaveUp {
			resuming = "given up, until an operator acts"
		}
		rows = append(rows, []string{"resuming", resuming}, []string{"resumes", strconv.Itoa(e.Resumes)})
	}
	if e.Undoing != nil {
		rows = append(rows, []string{"undoing for", word(errorText(e.Undoing))})
	}
	if e.ResultType != "" {
		rows = append(rows, []string{"result type", oneLine(e.ResultType)})
	}
	return append(rows, []string{"expires in", roughly(e.ExpiresIn)})
}

// stepRows is a table of e's steps, to follow another.
func stepRows(e idempotency.Entry) [][]string {
	if len(e.Steps) == 0 {
		return nil
	}
	rows := [][]string{nil, {"STEP", "STATE", "ID", "CAUSE", "ERROR"}}
	for _, step := range e.Steps {
		rows = append(rows, []string{word(step.Step), stateWord(step), step.ID, cell(string(step.Cause)), errorCell(step)})
	}
	return rows
}

// cell is [word] for a column that may be empty.
func cell(s string) string { return cmp.Or(word(s), "-") }

// errorWidth is how much of an error a list shows.
const errorWidth = 120

func errorCell(e idempotency.Entry) string {
	switch {
	case e.Status != nil:
		return word(shorten(errorText(e.Status), errorWidth))
	case errorIsUnread(e):
		return "(" + whyUnread + ")"
	default:
		return "-"
	}
}
