package idempotency_test

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

var oldSecret, newSecret = bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)

// wantLost plants data as key's record, and checks that a retry is refused.
func (p *replica) wantLost(key string, state store.State, data []byte) {
	p.t.Helper()
	p.rig.plant(key, state, data)
	p.charge(key).wantRefusal(idempotency.ReasonResultLost)
}

func TestDamagedRecordIsLostAndNeverRerun(t *testing.T) {
	for state, end := range map[store.State]step{store.Done: withMetadata(errDeclined), store.Held: failWith(errInDoubt)} {
		simulateCase(t, fmt.Sprint("state ", state), func(_ *testing.T, r *rig) {
			a := r.replica(idempotency.WithRerun())
			a.begin("k").finishWith(end)
			body, n := unsealed(r.record("k").Data), 0
			try := func(damage func(key string) []byte) {
				n++
				a.wantLost(fmt.Sprint(n), state, damage(fmt.Sprint(n)))
			}

			for i := range len(body) + 4 {
				try(func(key string) []byte { return sealed(key, body)[:i] })
				try(func(key string) []byte { data := sealed(key, body); data[i] ^= 0x10; return data })
			}
			// The rest have a good checksum, as records of a later release would.
			for i := range body {
				try(func(key string) []byte { return sealed(key, body[:i]) })
			}
			for _, change := range []struct{ at, to byte }{{0, 0}, {0, 2}, {1, 3 - body[1]}, {1, 0x40 | body[1]}, {2, 3}} {
				changed := slices.Clone(body)
				changed[change.at] = change.to
				try(func(key string) []byte { return sealed(key, changed) })
			}
			try(func(key string) []byte { return sealed(key, append(slices.Clone(body), 0)) })
			try(func(string) []byte { return r.record("k").Data })
			r.wantRuns(1)
		})
	}
}

func TestAnswerThatMakesNoSenseIsLost(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica()
		const start = "\x01\x02\x00\x00\x00" // an answer with no fingerprint or metadata
		r.plant("sound", store.Done, sealed("sound", []byte(start+"\x00\x00\x0a\x05run 7")))
		a.charge("sound").wantReplay(7)
		for key, outcome := range map[string]string{
			"an unknown outcome": "\x03", "an error that is OK": "\x01\x00\x00\x00", "a malformed response": "\x00\x00\xff",
		} {
			a.wantLost(key, store.Done, sealed(key, []byte(start+outcome)))
		}
		r.wantRuns(0)
	})
}

func TestEncryptionHidesTheWholeAnswer(t *testing.T) {
	r := newRig(t, memstore.New())
	a, b := r.pair(idempotency.WithEncryption(oldSecret))
	for key, do := range map[string]step{
		"response": withMetadata(nil), "error": withMetadata(errDeclined), "large": withPayload(bytes.Repeat([]byte("declined"), 10_000)),
	} {
		first := a.begin(key).finishWith(do)
		b.charge(key).wantReplayed(true).wantSameAs(first)
		data := r.record(key).Data
		wantNoText(t, string(data), "run ", "declined", "x-cost")
		wantEqual(t, "was compressed first", len(data) < 1000, true)
	}

	call := a.begin("committed")
	r.complete(call, receiptOf("run 4")).commit()
	call.finish(nil).wantFresh(4)
	a.leaveUnknown("settled")
	a.wantSettle(a.inspect("settled", idempotency.StateUnknown), foundRun(5), nil)
	b.charge("settled").wantReplay(5)
	wantNoText(t, string(r.record("committed").Data)+string(r.record("settled").Data), "run ")
	r.wantRuns(5)
}

func TestEncryptionKeyRotation(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		plain := r.replica(idempotency.WithRerun())
		before := r.replica(idempotency.WithEncryption(oldSecret), idempotency.WithDecryptionKeys(newSecret))
		during := r.replica(idempotency.WithDecryptionKeys(oldSecret), idempotency.WithEncryption(newSecret))
		after := r.replica(idempotency.WithEncryption(newSecret), idempotency.WithRerun())
		plain.charge("plain").wantFresh(1)
		before.charge("old").wantFresh(2)
		during.charge("new").wantFresh(3)

		after.charge("plain").wantReplay(1)
		during.charge("old").wantReplay(2)
		before.charge("new").wantReplay(3)
		after.charge("new").wantReplay(3)
		for _, p := range []*replica{plain, after} {
			p.charge("old").wantRefusal(idempotency.ReasonResultLost)
			wantText(t, p.inspect("old", idempotency.StateDone).Lost, "key that was not given")
		}
		r.wantRuns(3)
	})
}

func TestEncryptedAnswerIsBoundToItsIdentity(t *testing.T) {
	simulate(t, func(_ *testing.T, r *rig) {
		a := r.replica(idempotency.WithEncryption(oldSecret))
		r.replica().begin("plain").finish(errDeclined)
		a.charge("encrypted").wantFresh(2)

		// With its checksum mended, a plain record can be moved.
		r.plant("control", store.Done, sealed("control", unsealed(r.record("plain").Data)))
		a.charge("control").wantCode(codes.FailedPrecondition)
		a.wantLost("moved", store.Done, sealed("moved", unsealed(r.record("encrypted").Data)))
		r.wantRuns(2)
	})
}
