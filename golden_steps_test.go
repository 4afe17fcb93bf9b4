package idempotency_test

import (
	"bytes"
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
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// goldenCheckout is steps.json: all that checkoutForGolden leaves when it breaks.
type goldenCheckout struct {
	Records       map[string]struct{ ID, Data string }
	DownstreamKey string
}

// goldenToken stands for the random name of a call's series of attempts.
var goldenToken = store.Token(bytes.Repeat([]byte{7}, 16))

func checkoutForGolden(o orders, e *effects) step {
	return func(ctx context.Context, resp *testpb.Response) error {
		reserved, err := e.step(ctx, "reserve", nil)
		if err != nil {
			return err
		}
		quote, err := idempotency.Step(ctx, "quote/100%", func(ctx context.Context) (*testpb.Response, error) {
			tax, err := e.step(ctx, "tax", nil)
			return &testpb.Response{Receipt: tax}, err
		})
		if err != nil {
			return err
		}
		o.pay(running{ctx: ctx}, 100).wantAnswer(1)
		charged, err := e.step(ctx, "charge", status.Error(codes.Unavailable, "no bank"))
		resp.Lines = []string{reserved, quote.GetReceipt(), charged}
		return err
	}
}

// checkoutIDs follows the documented formats, without the library's code.
func checkoutIDs(series store.Token) map[string]store.ID {
	call := idOf(chargeMethod, "k")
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
	body := unsealed(rec.Data)
	if rec.State == store.Held {
		host := must(os.Hostname())
		at := bytes.LastIndex(body, []byte(host+"\x00"))
		notes := bytes.ReplaceAll(body[at+len(host):], rec.Version.Owner[:], goldenToken[:])
		body = protowire.AppendBytes(body[:at-protowire.SizeVarint(uint64(len(body)-at))], slices.Concat([]byte("host-1"), notes))
	}
	return binary.BigEndian.AppendUint32(body, crc32.Update(binary.BigEndian.Uint32(id[:]), crc32.MakeTable(crc32.Castagnoli), body))
}

func TestGoldenStepsAreWritten(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		g, o := golden[goldenCheckout]("steps.json"), newOrders(r, idempotency.WithRerun())
		r.script(checkoutForGolden(o, &effects{}))
		o.charge("k").wantRefusal(idempotency.ReasonOutcomeUnknown)
		synctest.Wait()

		ids := checkoutIDs(r.record("k").Version.Owner)
		for name, id := range checkoutIDs(goldenToken) {
			data := asGolden(id, must(r.store.Get(t.Context(), ids[name])))
			if got, want := fmt.Sprintf("%x %x", id, data), g.Records[name]; got != want.ID+" "+want.Data {
				t.Errorf("%q is %s, want %v", name, got, want)
			}
		}
		wantEqual(t, "records", len(must(r.store.Scan(t.Context(), store.Query{Limit: 100})).Entries), len(g.Records))
	})
}

func TestGoldenStepsAreRead(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		g, o := golden[goldenCheckout]("steps.json"), newOrders(r, idempotency.WithRerun())
		for name, entry := range g.Records {
			rec := store.Record{State: store.Done, TTL: defaultTTL, Data: must(hex.DecodeString(entry.Data))}
			if name == "claim with notes" || name == "step charge" {
				rec.State, rec.Version.Rev = store.Held, 1
			}
			must(r.store.Put(t.Context(), store.ID(must(hex.DecodeString(entry.ID))), store.Version{}, rec))
		}

		call := o.inspect("k", idempotency.StateUnknown)
		wantEqual(t, "the steps", statesOf(call), []string{"reserve done", "quote%2F100%25 done", "quote%2F100%25/tax done", "charge unknown"})
		charge := call.Steps[3]
		wantEqual(t, "the notes", fmt.Sprintln(call.Host, call.Cause, call.Status.Code(), charge.Cause, charge.Status.Message()),
			"host-1 doubt Unavailable error no bank\n")
		must(0, o.guard.Settle(t.Context(), charge, idempotency.Succeeded("settled")))

		var e effects
		var downstream idempotency.Call
		o.payments.script(func(ctx context.Context, _ *testpb.Response) error {
			downstream, _ = idempotency.FromContext(ctx)
			return nil
		})
		r.script(checkoutForGolden(o, &e))
		wantEqual(t, "the results", o.charge("k").wantCode(codes.OK).resp.GetLines(), []string{"reserve 1", "tax 2", "settled"})
		wantEqual(t, "the downstream key", downstream.Key, g.DownstreamKey)
		e.want(t)
	})
}
