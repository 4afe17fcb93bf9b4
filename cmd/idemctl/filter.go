package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
)

var causes = []idempotency.Cause{
	idempotency.CauseCrash, idempotency.CauseError, idempotency.CauseDoubt,
	idempotency.CauseCancelled, idempotency.CausePanic, idempotency.CauseForgotten,
	idempotency.CauseRolledBack, idempotency.CauseUnfinished, idempotency.CauseUnreadable,
}

// filter picks the unknown keys that meet all its conditions. The zero filter picks all.
type filter struct {
	conditions       []condition
	since            time.Time
	until            time.Time
	byError          bool
	byMethod, byStep bool
}

type condition struct {
	text    string // how the flag was understood
	matches func(idempotency.Entry) bool
}

// filterFlags are read in this order. Each parser adds a condition to the filter.
var filterFlags = []struct {
	name, usage string
	parse       func(f *filter, value string, now time.Time) error
}{
	{"scope", "only keys of this `SCOPE`", (*filter).parseScope},
	{"method", "only keys of this `METHOD`", (*filter).parseMethod},
	{"step", "the step of this `NAME`: of the call that is named, or as a filter", (*filter).parseStep},
	{"cause", "only keys with this `CAUSE`, or any in a list with commas: " + causeNames(causes), (*filter).parseCauses},
	{"error", "only keys whose handler's error has this `TEXT` in its code or message", (*filter).parseError},
	{"since", "only attempts that started at or after this `TIME`", (*filter).parseSince},
	{"until", "only attempts that started at or before this `TIME`", (*filter).parseUntil},
}

func addFilterFlags(cmd *cobra.Command) {
	for _, flag := range filterFlags {
		cmd.Flags().StringArray(flag.name, nil, flag.usage)
	}
}

// onlyValue refuses a flag that is empty or repeated. Passing over either would
// pick other keys than were meant.
func onlyValue(cmd *cobra.Command, name string) (value string, given bool, _ error) {
	if !cmd.Flags().Changed(name) {
		return "", false, nil
	}
	switch values, err := cmd.Flags().GetStringArray(name); {
	case err != nil:
		return "", true, exitUsage.errorf("--%s %w", name, err)
	case len(values) > 1:
		return "", true, exitUsage.errorf("--%s is given more than once", name)
	case len(values) == 0 || strings.TrimSpace(values[0]) == "":
		return "", true, exitUsage.errorf("--%s is empty", name)
	default:
		return values[0], true, nil
	}
}

func parseFilter(cmd *cobra.Command, now time.Time) (*filter, error) {
	f := &filter{}
	for _, flag := range filterFlags {
		switch value, given, err := onlyValue(cmd, flag.name); {
		case err != nil:
			return nil, err
		case given:
			if err := flag.parse(f, value, now); err != nil {
				return nil, exitUsage.errorf("--%s %w", flag.name, err)
			}
		}
	}
	return f, nil
}

func (f *filter) add(text string, matches func(idempotency.Entry) bool) {
	f.conditions = append(f.conditions, condition{text, matches})
}

func (f *filter) parseScope(value string, _ time.Time) error {
	scope, err := parseName(value)
	f.add("scope "+word(scope), func(e idempotency.Entry) bool { return e.Scope == scope })
	return err
}

func (f *filter) parseMethod(value string, _ time.Time) error {
	method, err := parseMethod(value)
	f.byMethod = true
	f.add("method "+formatMethod(method, word), func(e idempotency.Entry) bool { return e.Method == method })
	return err
}

func (f *filter) parseStep(value string, _ time.Time) error {
	step, err := parseName(value)
	f.byStep = true
	f.add("step "+word(step), func(e idempotency.Entry) bool { return e.Step == step })
	return err
}

func (f *filter) parseCauses(value string, _ time.Time) error {
	var wanted []idempotency.Cause
	for name := range strings.SplitSeq(strings.ToLower(value), ",") {
		cause := idempotency.Cause(strings.Replace(strings.TrimSpace(name), "canceled", "cancelled", 1))
		if !slices.Contains(causes, cause) {
			return fmt.Errorf("must be one or more of %s", causeNames(causes))
		}
		wanted = append(wanted, cause)
	}
	f.add("cause "+causeNames(wanted), func(e idempotency.Entry) bool { return slices.Contains(wanted, e.Cause) })
	return nil
}

func causeNames(list []idempotency.Cause) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(list), "[]"), " ", ",")
}

func (f *filter) parseError(value string, _ time.Time) error {
	f.byError = true
	f.add("error containing "+quote(value), func(e idempotency.Entry) bool {
		return e.Status != nil && strings.Contains(strings.ToLower(errorText(e.Status)), strings.ToLower(value))
	})
	return nil
}

func (f *filter) parseSince(value string, now time.Time) (err error) {
	f.since, err = parseTime(value, now)
	if err == nil && f.since.After(now) {
		return fmt.Errorf(`is %s, which is in the future; give a day or a zone, as in "yesterday 23:50 UTC"`, timestamp(f.since))
	}
	f.add("started from "+timestamp(f.since), func(e idempotency.Entry) bool { return !e.Started.Before(f.since) })
	return err
}

func (f *filter) parseUntil(value string, now time.Time) (err error) {
	f.until, err = parseTime(value, now)
	if err == nil && f.until.Before(f.since) {
		return fmt.Errorf("is %s, which is before --since, %s", timestamp(f.until), timestamp(f.since))
	}
	f.add("started up to "+timestamp(f.until), func(e idempotency.Entry) bool { return !e.Started.After(f.until) })
	return err
}

func (f *filter) matches(e idempotency.Entry) bool {
	return !slices.ContainsFunc(f.conditions, func(c condition) bool { return !c.matches(e) })
}

// listUnknown returns the keys that f picks, oldest first, and says on stderr how
// f was understood.
func (a *app) listUnknown(ctx context.Context, guard *idempotency.Guard, f *filter) ([]idempotency.Entry, error) {
	for _, c := range f.conditions {
		fmt.Fprintln(a.stderr, "filter:", c.text)
	}
	var entries []idempotency.Entry
	unread := 0
	for e, err := range guard.UnknownKeys(ctx) {
		switch {
		case err != nil:
			return nil, err
		case f.matches(e):
			entries = append(entries, e)
		case f.byError && errorIsUnread(e):
			unread++
		}
	}
	if unread > 0 {
		fmt.Fprintf(a.stderr, "--error left out %s whose error is %s\n", countKeys(unread), whyUnread)
	}
	slices.SortFunc(entries, func(x, y idempotency.Entry) int { return x.Started.Compare(y.Started) })
	return entries, markResumedSteps(ctx, guard, entries)
}
