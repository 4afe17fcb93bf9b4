package idempotency_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log"
	"log/slog"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// That each keyed call has exactly one Final event is checked by the harness,
// for every call of every test.

func TestEvents(t *testing.T) {
	simulateCase(t, "of a call and its duplicate", func(t *testing.T, r *rig) {
		var second journal[idempotency.Event]
		a := r.replica(idempotency.WithObserver(func(_ context.Context, e idempotency.Event) { second.add(e) }))
		first := a.begin("k")
		time.Sleep(time.Second)
		time.AfterFunc(2*time.Second, func() { first.finish(errDeclined) })
		a.charge("k")
		a.charge()
		a.call(balanceMethod, usualRequest(), "k")

		got := a.wantDecisions(idempotency.Executed, idempotency.Waited, idempotency.Replayed)
		wantEqual(t, "the second observer's events", second.all(), got)
		size := len(r.record("k").Data)
		for i, want := range []idempotency.Event{
			{Final: true, Code: codes.FailedPrecondition, Duration: 3 * time.Second, Size: size},
			{Duration: 2 * time.Second},
			{Final: true, Code: codes.FailedPrecondition, Duration: 2 * time.Second, Size: size},
		} {
			want.Scope, want.Method, want.Key, want.Decision, want.Why = "shared", chargeMethod, "k", got[i].Decision, got[i].Why
			wantEqual(t, "the event", got[i], want)
			wantEqual(t, "says why", got[i].Why != "", true)
		}
	})
	simulateCase(t, "of a key that is released, unknown and taken over", func(t *testing.T, r *rig) {
		a := r.replica(idempotency.WithRerun())
		r.script(failWith(errNotTried), failWith(errInDoubt))
		for range 3 {
			a.charge("k")
		}
		events := a.wantDecisions(idempotency.Released, idempotency.LeftUnknown, idempotency.TakenOver, idempotency.Executed)
		wantEqual(t, "the reason", events[1].Reason, idempotency.ReasonOutcomeUnknown)
	})
	simulateCase(t, "of a reconciled key", func(_ *testing.T, r *rig) {
		a := r.replica(reconcileTo(foundRun(1)))
		a.leaveUnknown("k")
		a.charge("k")
		a.wantDecisions(idempotency.LeftUnknown, idempotency.Settled, idempotency.Replayed)
	})
	simulateCase(t, "of a failing store", func(t *testing.T, r *rig) {
		a := r.replica()
		a.link.injectOnce(store.Held, func(context.Context, store.Record, sender) (store.Record, error) {
			return store.Record{Notices: []store.Notice{{Kind: store.CacheBypassed, Err: context.DeadlineExceeded}}}, errCut
		})
		a.charge("k")
		events := a.wantDecisions(idempotency.CacheBypassed, idempotency.Refused)
		wantEqual(t, "the causes", []error{events[0].Err, events[1].Err}, []error{context.DeadlineExceeded, errCut})
		wantEqual(t, "the refusal", []any{events[1].Reason, events[1].Code}, []any{idempotency.ReasonStoreUnavailable, codes.Unavailable})
	})
}

// logBook collects the lines of a JSON logger.
type logBook struct{ journal[string] }

func (b *logBook) Write(line []byte) (int, error) { b.add(string(line)); return len(line), nil }
func (b *logBook) logger() *slog.Logger           { return slog.New(slog.NewJSONHandler(b, nil)) }
func (b *logBook) text() string                   { return strings.Join(b.all(), "") }

// column returns the named fields of each line.
func (b *logBook) column(names ...string) (column []string) {
	for _, line := range b.all() {
		var fields map[string]any
		must(0, json.Unmarshal([]byte(line), &fields))
		var values []string
		for _, name := range names {
			if value, ok := fields[name]; ok {
				values = append(values, fmt.Sprint(value))
			}
		}
		column = append(column, strings.Join(values, " "))
	}
	return column
}

func TestAuditLog(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var book logBook
		r.unobserved = true
		a := r.replica(idempotency.WithAuditLog(book.logger()), idempotency.WithRejectDuplicates())
		req := &testpb.Request{Note: "secret request"}
		r.script(withPayload([]byte("secret response")), failWith(status.Error(codes.Aborted, "secret error")),
			failWith(idempotency.OutcomeUnknown(status.Error(codes.Aborted, "secret doubt"))))
		for _, key := range []string{"a", "a", "b", "b", "c", `"secret"key"`} {
			a.call(chargeMethod, req, key)
		}
		a.charge("a")
		a.charge()

		wantEqual(t, "the log", book.column("level", "scope", "key", "decision", "code", "reason"), []string{
			"INFO shared a executed OK",
			"INFO shared a refused AlreadyExists DUPLICATE",
			"INFO shared b executed Aborted",
			"INFO shared b replayed Aborted",
			"INFO shared c left_unknown Unknown OUTCOME_UNKNOWN",
			"INFO   refused InvalidArgument KEY_INVALID",
			"INFO shared a refused InvalidArgument KEY_REUSED",
		})
		for _, line := range book.all() {
			wantText(t, line, `"time":`, `"why":`, `"duration":`, `"method":"`+chargeMethod)
			wantNoText(t, line, "secret", "run 1", "alice")
		}
	})
}

func TestHashedLogs(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var book logBook
		secret := []byte("sixteen bytes ok")
		hash := func(text string) string {
			mac := hmac.New(sha256.New, secret)
			mac.Write([]byte(text))
			return fmt.Sprintf("%x", mac.Sum(nil)[:16])
		}
		a := r.replica(idempotency.WithHashedLogs(secret), idempotency.WithAuditLog(book.logger()), idempotency.WithLogger(book.logger()))
		a.leaveUnknown("bob@example.com")

		hashes := hash("shared") + " " + hash("bob@example.com")
		wantEqual(t, "both logs", book.column("level", "scope", "key"), []string{"INFO " + hashes, "WARN " + hashes})
		wantNoText(t, book.text(), "bob", "shared")
		wantEqual(t, "the observer's key", a.events.all()[0].Key, "bob@example.com")
	})
}

func TestFailuresThatNeedAPersonAreLoggedWithNoObserver(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		var book logBook
		r.unobserved = true
		a := r.replica(idempotency.WithLogger(book.logger()))
		a.charge("quiet")
		a.charge("quiet")
		a.charge("")
		a.call(chargeMethod, &testpb.Request{}, "quiet")
		a.begin("quiet too").finish(errDeclined)

		a.leaveUnknown("unknown")
		r.plant("damaged", store.Done, nil)
		a.charge("damaged")
		call := a.begin("unsaved")
		a.link.cut()
		call.finish(nil)
		for range 20 {
			a.charge("outage")
			time.Sleep(100 * time.Millisecond)
		}

		wantEqual(t, "the log", book.column("level", "key", "decision", "reason"), []string{
			"WARN unknown left_unknown OUTCOME_UNKNOWN",
			"ERROR damaged refused RESULT_LOST",
			"ERROR unsaved save_failed",
			"ERROR outage refused STORE_UNAVAILABLE",
			"ERROR outage refused STORE_UNAVAILABLE",
		})
		wantText(t, book.text(), errCut.Error())
	})
}

func TestDefaultLoggerIsSlogs(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		g := must(idempotency.New(r.store, idempotency.SharedScope))
		book := captureDefaultLog(t)

		r.script(failWith(errInDoubt))
		_, _ = callDirectly(t.Context(), g, "k", usualRequest(), r.handleAny)
		wantEqual(t, "the log", book.column("key", "decision"), []string{"k left_unknown"})
	})
}

func captureDefaultLog(t *testing.T) *logBook {
	// SetDefault also redirects package log, and does not undo that.
	book, logger, flags, output := &logBook{}, slog.Default(), log.Flags(), log.Writer()
	t.Cleanup(func() { slog.SetDefault(logger); log.SetFlags(flags); log.SetOutput(output) })
	slog.SetDefault(book.logger())
	return book
}
