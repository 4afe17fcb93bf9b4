package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// That each keyed call has exactly one Final event is checked by the harness,
// for every call of every test.

func TestEvents(t *testing.T) {
	rig.SimulateCase(t, "of a call and its duplicate", func(t *testing.T, r *rig.Service) {
		var second rig.List[idempotency.Event]
		a := r.Replica(idempotency.WithObserver(func(_ context.Context, e idempotency.Event) { second.Add(e) }))
		first := a.Begin("k")
		time.Sleep(time.Second)
		time.AfterFunc(2*time.Second, func() { first.Finish(rig.ErrDeclined) })
		a.Charge("k")
		a.Charge()
		a.Call(balanceMethod, rig.UsualRequest(), "k")

		got := a.WantDecisions(idempotency.Executed, idempotency.Waited, idempotency.Replayed)
		rig.WantEqual(t, "the second observer's events", second.All(), got)
		size := len(r.Record("k").Data)
		for i, want := range []idempotency.Event{
			{Final: true, Code: codes.FailedPrecondition, Duration: 3 * time.Second, Size: size},
			{Duration: 2 * time.Second},
			{Final: true, Code: codes.FailedPrecondition, Duration: 2 * time.Second, Size: size},
		} {
			want.Scope, want.Method, want.Key, want.Decision, want.Why = "shared", rig.ChargeMethod, "k", got[i].Decision, got[i].Why
			rig.WantEqual(t, "the event", got[i], want)
			rig.WantEqual(t, "says why", got[i].Why != "", true)
		}
	})
	rig.SimulateCase(t, "of a key that is released, unknown and taken over", func(t *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithRerun())
		r.Script(rig.FailWith(rig.ErrNotTried), rig.FailWith(rig.ErrInDoubt))
		for range 3 {
			a.Charge("k")
		}
		events := a.WantDecisions(idempotency.Released, idempotency.LeftUnknown, idempotency.TakenOver, idempotency.Executed)
		rig.WantEqual(t, "the reason", events[1].Reason, idempotency.ReasonOutcomeUnknown)
	})
	rig.SimulateCase(t, "of a reconciled key", func(_ *testing.T, r *rig.Service) {
		a := r.Replica(rig.ReconcileTo(rig.FoundRun(1)))
		a.LeaveUnknown("k")
		a.Charge("k")
		a.WantDecisions(idempotency.LeftUnknown, idempotency.Settled, idempotency.Replayed)
	})
	rig.SimulateCase(t, "of a failing store", func(t *testing.T, r *rig.Service) {
		a := r.Replica()
		a.Store.InjectOnce(store.Held, func(context.Context, store.Record, rig.Send) (store.Record, error) {
			return store.Record{Notices: []store.Notice{{Kind: store.CacheBypassed, Err: context.DeadlineExceeded}}}, rig.ErrStoreCut
		})
		a.Charge("k")
		events := a.WantDecisions(idempotency.CacheBypassed, idempotency.Refused)
		rig.WantEqual(t, "the causes", []error{events[0].Err, events[1].Err}, []error{context.DeadlineExceeded, rig.ErrStoreCut})
		rig.WantEqual(t, "the refusal", []any{events[1].Reason, events[1].Code}, []any{idempotency.ReasonStoreUnavailable, codes.Unavailable})
	})
}

// logBook collects the lines of a JSON logger.
type logBook struct{ rig.List[string] }

func (b *logBook) Write(line []byte) (int, error) { b.Add(string(line)); return len(line), nil }
func (b *logBook) logger() *slog.Logger           { return slog.New(slog.NewJSONHandler(b, nil)) }
func (b *logBook) text() string                   { return strings.Join(b.All(), "") }

// column returns the named fields of each line.
func (b *logBook) column(names ...string) (column []string) {
	for _, line := range b.All() {
		var fields map[string]any
		rig.Must(0, json.Unmarshal([]byte(line), &fields))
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
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var book logBook
		r.Unobserved = true
		a := r.Replica(idempotency.WithAuditLog(book.logger()), idempotency.WithRejectDuplicates())
		req := &testpb.Request{Note: "secret request"}
		r.Script(rig.WithPayload([]byte("secret response")), rig.FailWith(status.Error(codes.Aborted, "secret error")),
			rig.FailWith(idempotency.OutcomeUnknown(status.Error(codes.Aborted, "secret doubt"))))
		for _, key := range []string{"a", "a", "b", "b", "c", `"secret"key"`} {
			a.Call(rig.ChargeMethod, req, key)
		}
		a.Charge("a")
		a.Charge()

		rig.WantEqual(t, "the log", book.column("level", "scope", "key", "decision", "code", "reason"), []string{
			"INFO shared a executed OK",
			"INFO shared a refused AlreadyExists DUPLICATE",
			"INFO shared b executed Aborted",
			"INFO shared b replayed Aborted",
			"INFO shared c left_unknown Unknown OUTCOME_UNKNOWN",
			"INFO   refused InvalidArgument KEY_INVALID",
			"INFO shared a refused InvalidArgument KEY_REUSED",
		})
		for _, line := range book.All() {
			rig.WantText(t, line, `"time":`, `"why":`, `"duration":`, `"method":"`+rig.ChargeMethod)
			rig.WantNoText(t, line, "secret", "run 1", "alice")
		}
	})
}

func TestHashedLogs(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var book logBook
		secret := []byte("sixteen bytes ok")
		hash := func(text string) string {
			mac := hmac.New(sha256.New, secret)
			mac.Write([]byte(text))
			return fmt.Sprintf("%x", mac.Sum(nil)[:16])
		}
		a := r.Replica(idempotency.WithHashedLogs(secret), idempotency.WithAuditLog(book.logger()), idempotency.WithLogger(book.logger()))
		a.LeaveUnknown("bob@example.com")

		hashes := hash("shared") + " " + hash("bob@example.com")
		rig.WantEqual(t, "both logs", book.column("level", "scope", "key"), []string{"INFO " + hashes, "WARN " + hashes})
		rig.WantNoText(t, book.text(), "bob", "shared")
		rig.WantEqual(t, "the observer's key", a.Events.All()[0].Key, "bob@example.com")
	})
}

func TestFailuresThatNeedAPersonAreLoggedWithNoObserver(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		var book logBook
		r.Unobserved = true
		a := r.Replica(idempotency.WithLogger(book.logger()))
		a.Charge("quiet")
		a.Charge("quiet")
		a.Charge("")
		a.Call(rig.ChargeMethod, &testpb.Request{}, "quiet")
		a.Begin("quiet too").Finish(rig.ErrDeclined)

		a.LeaveUnknown("unknown")
		r.Plant("damaged", store.Done, nil)
		a.Charge("damaged")
		call := a.Begin("unsaved")
		a.Store.Cut()
		call.Finish(nil)
		for range 20 {
			a.Charge("outage")
			time.Sleep(100 * time.Millisecond)
		}

		rig.WantEqual(t, "the log", book.column("level", "key", "decision", "reason"), []string{
			"WARN unknown left_unknown OUTCOME_UNKNOWN",
			"ERROR damaged refused RESULT_LOST",
			"ERROR unsaved save_failed",
			"ERROR outage refused STORE_UNAVAILABLE",
			"ERROR outage refused STORE_UNAVAILABLE",
		})
		rig.WantText(t, book.text(), rig.ErrStoreCut.Error())
	})
}

func TestDefaultLoggerIsSlogs(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		g := rig.Must(idempotency.New(r.Store, idempotency.SharedScope))
		book := captureDefaultLog(t)

		r.Script(rig.FailWith(rig.ErrInDoubt))
		_, _ = rig.CallDirectly(t.Context(), g, "k", rig.UsualRequest(), r.Handler)
		rig.WantEqual(t, "the log", book.column("key", "decision"), []string{"k left_unknown"})
	})
}

func captureDefaultLog(t *testing.T) *logBook {
	// SetDefault also redirects package log, and does not undo that.
	book, logger, flags, output := &logBook{}, slog.Default(), log.Flags(), log.Writer()
	t.Cleanup(func() { slog.SetDefault(logger); log.SetFlags(flags); log.SetOutput(output) })
	slog.SetDefault(book.logger())
	return book
}
