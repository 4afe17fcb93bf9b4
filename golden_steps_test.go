package idempotency_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"os"
	"slices"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// goldenCheckout is steps.json: all that checkoutForGolden leaves when it breaks.
type goldenCheckout struct {
	Records       map[string]struct{ ID, Data string }
	DownstreamKey string
	// Rewritten has the data that is now written in place of some of Records.
	Rewritten map[string]string
}

// goldenToken stands for the random name of a call's series of attempts.
var goldenToken = store.Token(bytes.Repeat([]byte{7}, 16))

func checkoutForGolden(o rig.Orders, e *rig.Effects) rig.Action {
	return func(ctx context.Context, resp *testpb.Response) error {
		reserved, err := e.Step(ctx, "reserve", nil)
		if err != nil {
			return err
		}
		quote, err := idempotency.Step(ctx, "quote/100%", func(ctx context.Context) (*testpb.Response, error) {
			tax, err := e.Step(ctx, "tax", nil)
			return &testpb.Response{Receipt: tax}, err
		})
		if err != nil {
			return err
		}
		o.Pay(rig.HeldCall{Ctx: ctx}, 100).WantAnswer(1)
		charged, err := e.Step(ctx, "charge", status.Error(codes.Unavailable, "no bank"))
		resp.Lines = []string{reserved, quote.GetReceipt(), charged}
		return err
	}
}

// checkoutIDs follows the documented formats, without the library's code.
func checkoutIDs(series store.Token) map[string]store.ID {
	call := rig.IDOf(rig.ChargeMethod, "k")
	id := func(kind, rest string) store.ID {
		sum := sha256.Sum256([]byte("\x00" + kind + string(call[:]) + rest))
		return store.ID(sum[:16])
	}
	ids := map[string]store.ID{"claim with notes": call, "downstream journal 0": id("journal", string(series[:])+"\x00")}
	for n, path := range []string{"reserve", "quote%2F100%25", "quote%2F100%25/tax", "charge"} {
		ids["step "+path], ids[fmt.Sprint("step index ", n)] = id("step", path), id("journal", string(rune(n)))
	}
	return ids
}

// asGolden gives a record the golden files' host and series, and the checksum for id.
func asGolden(id store.ID, rec store.Record) []byte {
	body := rig.StripChecksum(rec.Data)
	if rec.State == store.Held {
		host := rig.Must(os.Hostname())
		at := bytes.LastIndex(body, []byte(host+"\x00"))
		notes := bytes.ReplaceAll(body[at+len(host):], rec.Version.Owner[:], goldenToken[:])
		body = protowire.AppendBytes(body[:at-protowire.SizeVarint(uint64(len(body)-at))], slices.Concat([]byte("host-1"), notes))
	}
	return binary.BigEndian.AppendUint32(body, crc32.Update(binary.BigEndian.Uint32(id[:]), crc32.MakeTable(crc32.Castagnoli), body))
}

func TestGoldenStepsAreWritten(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		g, o := golden[goldenCheckout]("steps.json"), rig.NewOrders(r, idempotency.WithRerun())
		guard, _ := core.Open(o.Guard)
		guard.Engine.Build = "00000001"
		r.Script(checkoutForGolden(o, &rig.Effects{}))
		o.Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		synctest.Wait()

		ids := checkoutIDs(r.Record("k").Version.Owner)
		for name, id := range checkoutIDs(goldenToken) {
			data := asGolden(id, rig.Must(r.Store.Get(t.Context(), ids[name])))
			want := g.Records[name]
			want.Data = cmp.Or(g.Rewritten[name], want.Data)
			if got := fmt.Sprintf("%x %x", id, data); got != want.ID+" "+want.Data {
				t.Errorf("%q is %s, want %v", name, got, want)
			}
		}
		rig.WantEqual(t, "records", len(rig.Must(r.Store.Scan(t.Context(), store.Query{Limit: 100})).Entries), len(g.Records))
	})
}

func TestGoldenStepsAreRead(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		g, o := golden[goldenCheckout]("steps.json"), rig.NewOrders(r, idempotency.WithRerun())
		for name, entry := range g.Records {
			rec := store.Record{State: store.Done, TTL: rig.DefaultTTL, Data: rig.Must(hex.DecodeString(entry.Data))}
			if name == "claim with notes" || name == "step charge" {
				rec.State, rec.Version.Rev = store.Held, 1
			}
			rig.Must(r.Store.Put(t.Context(), store.ID(rig.Must(hex.DecodeString(entry.ID))), store.Version{}, rec))
		}

		call := o.Inspect("k", idempotency.StateUnknown)
		rig.WantEqual(t, "the steps", rig.StepStates(call), []string{"reserve done", "quote%2F100%25 done", "quote%2F100%25/tax done", "charge unknown"})
		charge := call.Steps[3]
		rig.WantEqual(t, "the notes", fmt.Sprintln(call.Host, call.Cause, call.Status.Code(), charge.Cause, charge.Status.Message()),
			"host-1 doubt Unavailable error no bank\n")
		rig.Must(0, o.Guard.Settle(t.Context(), charge, idempotency.Succeeded("settled")))

		var e rig.Effects
		var downstream idempotency.Call
		o.Payments.Script(func(ctx context.Context, _ *testpb.Response) error {
			downstream, _ = idempotency.FromContext(ctx)
			return nil
		})
		r.Script(checkoutForGolden(o, &e))
		rig.WantEqual(t, "the results", o.Charge("k").WantCode(codes.OK).Resp.GetLines(), []string{"reserve 1", "tax 2", "settled"})
		rig.WantEqual(t, "the downstream key", downstream.Key, g.DownstreamKey)
		e.Want(t)
	})
}
