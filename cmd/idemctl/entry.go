package main

import (
	"context"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
)

// identity is a command's SCOPE METHOD KEY.
type identity struct{ scope, method, key string }

func identityArgs(_ *cobra.Command, args []string) error {
	if len(args) != 3 {
		return exitUsage.errorf("want SCOPE METHOD KEY, got %d arguments", len(args))
	}
	return nil
}

// typedMethod matches /pkg.Service/Method, pkg.Service/Method and pkg.Service.Method.
var typedMethod = regexp.MustCompile(`^(?:/([^/]+)/([^/]+)|([^/]+)/([^/]+)|/?([\w.]+)\.(\w+))$`)

func parseIdentity(args []string) (identity, error) {
	var parts [3]string
	for i, name := range [...]string{"SCOPE", "METHOD", "KEY"} {
		var err error
		if parts[i], err = unquote(args[i]); err != nil {
			return identity{}, exitUsage.errorf("%s starts with a double quote, but is not quoted text as idemctl prints it", name)
		}
		if parts[i] == "" {
			return identity{}, exitUsage.errorf("%s is empty", name)
		}
	}
	if !typedMethod.MatchString(parts[1]) {
		return identity{}, exitUsage.errorf("METHOD must look like pkg.Service/Method or pkg.Service.Method")
	}
	return identity{parts[0], typedMethod.ReplaceAllString(parts[1], "/$1$3$5/$2$4$6"), parts[2]}, nil
}

// inspect fails if the key has no record.
func (id identity) inspect(ctx context.Context, guard *idempotency.Guard) (idempotency.Entry, error) {
	e, err := guard.Inspect(ctx, id.scope, id.method, id.key)
	if err != nil || e.State != idempotency.StateAbsent {
		return e, err
	}
	hint := "it is new, released or expired, or the servers use another prefix or table"
	if strings.Contains(id.scope+id.key, `\`) {
		hint += `; escapes count only in double quotes that reach idemctl, as in '"a\nb"'`
	}
	return e, exitState.errorf("there is no record of this key: %s", hint)
}

// entryJSON is a key under --json.
type entryJSON struct {
	Scope      string            `json:"scope"`
	Method     string            `json:"method"`
	Key        string            `json:"key"`
	ID         string            `json:"id"`
	State      idempotency.State `json:"state"`
	ExpiresIn  float64           `json:"expires_in_seconds"`
	Attempt    int               `json:"attempt,omitempty"`
	Started    string            `json:"started,omitempty"`
	Host       string            `json:"host,omitempty"`
	UnknownFor float64           `json:"unknown_for_seconds,omitempty"`
}

func newEntryJSON(e idempotency.Entry) entryJSON {
	j := entryJSON{
		Scope: text(e.Scope), Method: text(e.Method), Key: text(e.Key), ID: e.ID, State: e.State,
		ExpiresIn: e.ExpiresIn.Seconds(), Attempt: e.Attempt, Host: text(e.Host), UnknownFor: e.UnknownFor.Seconds(),
	}
	if !e.Started.IsZero() {
		j.Started = timestamp(e.Started)
	}
	return j
}

func entryRows(e idempotency.Entry) [][]string {
	rows := [][]string{
		{"scope", word(e.Scope)}, {"method", word(e.Method)}, {"key", word(e.Key)},
		{"id", e.ID}, {"state", string(e.State)},
	}
	if !e.Started.IsZero() {
		rows = append(rows, []string{"started", timestamp(e.Started)}, []string{"host", word(e.Host)},
			[]string{"attempt", strconv.Itoa(e.Attempt)})
	}
	if e.State == idempotency.StateUnknown {
		rows = append(rows, []string{"unknown for", roughly(e.UnknownFor)})
	}
	return append(rows, []string{"expires in", roughly(e.ExpiresIn)})
}
