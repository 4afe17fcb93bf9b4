package main

import (
	"context"
	"encoding/hex"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/store"
)

const targetHelp = `Name the key by SCOPE METHOD KEY, or by --id with the ID that its handler saw.
--step picks one of that call's steps, by its name as idemctl prints it. A step
also has an ID of its own.`

// identity is a command's SCOPE METHOD KEY.
type identity struct{ scope, method, key string }

// target is the one record that a command is about.
type target struct {
	identity
	id   string // in place of the identity
	step string
}

func addIDFlag(cmd *cobra.Command) {
	cmd.Flags().StringArray("id", nil, "the `ID` of a call or a step, in place of SCOPE METHOD KEY")
}

func parseTarget(cmd *cobra.Command, args []string) (t target, err error) {
	step, hasStep, err := onlyValue(cmd, "step")
	if err != nil {
		return t, err
	}
	t.step, err = parseName(step)
	if hasStep && err != nil {
		return t, exitUsage.errorf("--step %w", err)
	}
	id, hasID, err := onlyValue(cmd, "id")
	t.id = strings.TrimSpace(id)
	switch {
	case err != nil:
	case hasID && len(args) > 0:
		err = exitUsage.errorf("--id takes the place of SCOPE METHOD KEY; give one or the other")
	case hasID && uuid.Validate(t.id) != nil:
		err = exitUsage.errorf("--id must be 32 hex digits")
	case hasID:
	case len(args) != 3:
		err = exitUsage.errorf("want SCOPE METHOD KEY or --id, got %d arguments", len(args))
	default:
		t.identity, err = parseIdentity(args)
	}
	return t, err
}

// typedMethod matches /pkg.Service/Method, pkg.Service/Method and pkg.Service.Method.
var typedMethod = regexp.MustCompile(`^(?:/([^/]+)/([^/]+)|([^/]+)/([^/]+)|/?([\w.]+)\.(\w+))$`)

func parseIdentity(args []string) (id identity, err error) {
	id.scope, err = parseName(args[0])
	if err != nil {
		return id, exitUsage.errorf("SCOPE %w", err)
	}
	id.method, err = parseMethod(args[1])
	if err != nil {
		return id, exitUsage.errorf("METHOD %w", err)
	}
	id.key, err = parseName(args[2])
	if err != nil {
		return id, exitUsage.errorf("KEY %w", err)
	}
	return id, nil
}

// parseName reads a scope or a key. Its error, like parseMethod's, follows the argument's name.
func parseName(arg string) (string, error) {
	switch name, err := unquote(arg); {
	case err != nil:
		return "", errors.New("starts with a double quote, but is not quoted text as idemctl prints it")
	case name == "":
		return "", errors.New("is empty")
	default:
		return name, nil
	}
}

// parseMethod takes quoted text as it is, since an operation may have any name.
func parseMethod(arg string) (string, error) {
	method, err := parseName(arg)
	switch {
	case err != nil || method != arg:
		return method, err
	case !typedMethod.MatchString(method):
		return "", errors.New(`must look like pkg.Service/Method, pkg.Service.Method or /orders/ship; quote any other operation's name, as in '"ship"'`)
	default:
		return typedMethod.ReplaceAllString(method, "/$1$3$5/$2$4$6"), nil
	}
}

// formatMethod prints a method with format, [text] or [word], so that [parseMethod] reads it back.
func formatMethod(method string, format func(string) string) string {
	if read, err := parseMethod(format(method)); method != "" && (err != nil || read != method) {
		return quote(method)
	}
	return format(method)
}

// inspect fails if there is no record. A call may have none but its steps'.
func (t target) inspect(ctx context.Context, guard *idempotency.Guard) (e idempotency.Entry, err error) {
	if t.id != "" {
		e, err = guard.InspectID(ctx, t.id)
	} else {
		e, err = guard.Inspect(ctx, t.scope, t.method, t.key)
	}
	switch {
	case err != nil:
		return e, err
	case e.State == idempotency.StateAbsent && len(e.Steps) == 0:
		hint := "it is new, released or expired, or the servers use another prefix or table"
		if strings.Contains(t.scope+t.key, `\`) {
			hint += `; escapes count only in double quotes that reach idemctl, as in '"a\nb"'`
		}
		return e, exitState.errorf("there is no record of this key: %s", hint)
	case t.step == "" || t.step == e.Step:
		return e, nil
	}
	step, err := findStep(ctx, guard, e, t.step)
	if err == nil && step.State == idempotency.StateAbsent {
		return e, exitState.errorf("there is no record of step %s: show lists a call's steps, given the servers' keys if they encrypt", word(t.step))
	}
	step.Steps = stepsWithin(e, t.step)
	return step, err
}

// findStep also finds a step that its call does not list. A crash can come between a step's
// claim and its listing, though never between that and its run.
func findStep(ctx context.Context, guard *idempotency.Guard, call idempotency.Entry, path string) (idempotency.Entry, error) {
	if i := slices.IndexFunc(call.Steps, func(step idempotency.Entry) bool { return step.Step == path }); i >= 0 {
		return call.Steps[i], nil
	}
	callID, err := hex.DecodeString(call.ID)
	if err != nil {
		return idempotency.Entry{}, err
	}
	id := engine.StepID(store.ID(callID), path)
	return guard.InspectID(ctx, hex.EncodeToString(id[:]))
}

// inspectToSettle is inspect, but gives the key that stands in for a step whose result cannot be read.
func (t target) inspectToSettle(ctx context.Context, guard *idempotency.Guard) (idempotency.Entry, error) {
	e, err := t.inspect(ctx, guard)
	if err != nil || t.step == "" || e.State != idempotency.StateDone {
		return e, err
	}
	t.step = ""
	call, err := t.inspect(ctx, guard)
	if correction, ok := correctionOf(call, e.Step); ok {
		return correction, nil
	}
	return e, err
}

// stepsWithin returns the call's steps inside the step at path, or all for "".
func stepsWithin(call idempotency.Entry, path string) []idempotency.Entry {
	return slices.DeleteFunc(slices.Clone(call.Steps), func(step idempotency.Entry) bool {
		return path != "" && !strings.HasPrefix(step.Step, path+"/")
	})
}
