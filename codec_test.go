package idempotency_test

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestDamagedRecordIsLostAndNeverRerun(t *testing.T) {
	for state, end := range map[store.State]rig.Action{store.Done: rig.WithMetadata(rig.ErrDeclined), store.Held: rig.FailWith(rig.ErrInDoubt)} {
		rig.SimulateCase(t, fmt.Sprint("state ", state), func(_ *testing.T, r *rig.Service) {
			a := r.Replica(idempotency.WithRerun())
			a.Begin("k").FinishWith(end)
			body, n := rig.StripChecksum(r.Record("k").Data), 0
			try := func(damage func(key string) []byte) {
				n++
				a.WantLost(fmt.Sprint(n), state, damage(fmt.Sprint(n)))
			}

			for i := range len(body) + 4 {
				try(func(key string) []byte { return rig.AddChecksum(key, body)[:i] })
				try(func(key string) []byte { data := rig.AddChecksum(key, body); data[i] ^= 0x10; return data })
			}
			// The rest have a good checksum, as records of a later release would.
			for i := range body {
				try(func(key string) []byte { return rig.AddChecksum(key, body[:i]) })
			}
			for _, change := range []struct{ at, to byte }{{0, 0}, {0, 2}, {1, 3 - body[1]}, {1, 0x40 | body[1]}, {2, 3}} {
				changed := slices.Clone(body)
				changed[change.at] = change.to
				try(func(key string) []byte { return rig.AddChecksum(key, changed) })
			}
			try(func(key string) []byte { return rig.AddChecksum(key, append(slices.Clone(body), 0)) })
			try(func(string) []byte { return r.Record("k").Data })
			r.WantRuns(1)
		})
	}
}

func TestAnswerThatMakesNoSenseIsLost(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica()
		const start = "\x01\x02\x00\x00\x00" // an answer with no fingerprint or metadata
		r.Plant("sound", store.Done, rig.AddChecksum("sound", []byte(start+"\x00\x00\x0a\x05run 7")))
		a.Charge("sound").WantReplay(7)
		for key, outcome := range map[string]string{
			"an unknown outcome": "\x03", "an error that is OK": "\x01\x00\x00\x00", "a malformed response": "\x00\x00\xff",
		} {
			a.WantLost(key, store.Done, rig.AddChecksum(key, []byte(start+outcome)))
		}
		r.WantRuns(0)
	})
}

func TestEncryptionHidesTheWholeAnswer(t *testing.T) {
	r := rig.NewService(t, memstore.New())
	a, b := r.Pair(idempotency.WithEncryption(rig.OldSecret))
	for key, do := range map[string]rig.Action{
		"response": rig.WithMetadata(nil), "error": rig.WithMetadata(rig.ErrDeclined), "large": rig.WithPayload(bytes.Repeat([]byte("declined"), 10_000)),
	} {
		first := a.Begin(key).FinishWith(do)
		b.Charge(key).WantReplayed(true).WantSameAs(first)
		data := r.Record(key).Data
		rig.WantNoText(t, string(data), "run ", "declined", "x-cost")
		rig.WantEqual(t, "was compressed first", len(data) < 1000, true)
	}

	call := a.Begin("committed")
	r.Complete(call, rig.ReceiptOf("run 4")).Commit()
	call.Finish(nil).WantFresh(4)
	a.LeaveUnknown("settled")
	a.WantSettle(a.Inspect("settled", idempotency.StateUnknown), rig.FoundRun(5), nil)
	b.Charge("settled").WantReplay(5)
	rig.WantNoText(t, string(r.Record("committed").Data)+string(r.Record("settled").Data), "run ")
	r.WantRuns(5)
}

func TestEncryptionKeyRotation(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		plain := r.Replica(idempotency.WithRerun())
		before := r.Replica(idempotency.WithEncryption(rig.OldSecret), idempotency.WithDecryptionKeys(rig.NewSecret))
		during := r.Replica(idempotency.WithDecryptionKeys(rig.OldSecret), idempotency.WithEncryption(rig.NewSecret))
		after := r.Replica(idempotency.WithEncryption(rig.NewSecret), idempotency.WithRerun())
		plain.Charge("plain").WantFresh(1)
		before.Charge("old").WantFresh(2)
		during.Charge("new").WantFresh(3)

		after.Charge("plain").WantReplay(1)
		during.Charge("old").WantReplay(2)
		before.Charge("new").WantReplay(3)
		after.Charge("new").WantReplay(3)
		for _, p := range []*rig.Replica{plain, after} {
			p.Charge("old").WantRefusal(idempotency.ReasonResultLost)
			rig.WantText(t, p.Inspect("old", idempotency.StateDone).Lost, "key that was not given")
		}
		r.WantRuns(3)
	})
}

func TestEncryptedAnswerIsBoundToItsIdentity(t *testing.T) {
	rig.Simulate(t, func(_ *testing.T, r *rig.Service) {
		a := r.Replica(idempotency.WithEncryption(rig.OldSecret))
		r.Replica().Begin("plain").Finish(rig.ErrDeclined)
		a.Charge("encrypted").WantFresh(2)

		// With its checksum mended, a plain record can be moved.
		r.Plant("control", store.Done, rig.AddChecksum("control", rig.StripChecksum(r.Record("plain").Data)))
		a.Charge("control").WantCode(codes.FailedPrecondition)
		a.WantLost("moved", store.Done, rig.AddChecksum("moved", rig.StripChecksum(r.Record("encrypted").Data)))
		r.WantRuns(2)
	})
}
