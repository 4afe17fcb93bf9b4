package idempotency

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/store"
)

// Complete saves resp as the call's answer inside the handler's own
// transaction, so that the effect and the answer commit together or not at all.
// With [WithRerun], effects in that transaction happen exactly once, crash or not.
//
// ctx is the handler's. If Complete fails, the handler must roll back; the error
// is a [store.ErrNotOwner] if the key has passed to another attempt. Once
// committed, resp and the headers and trailers set so far are the answer,
// whatever the handler returns. In a call that has no key, Complete does nothing.
func Complete(ctx context.Context, tx store.Tx, resp proto.Message) error {
	if err := complete(ctx, tx, resp); err != nil {
		return fmt.Errorf("idempotency: Complete: %w", err)
	}
	return nil
}

func complete(ctx context.Context, tx store.Tx, resp proto.Message) error {
	ex := executionFrom(ctx)
	switch {
	case tx == nil || resp == nil:
		return errors.New("the transaction or the response is nil")
	case ex == nil && grpc.ServerTransportStreamFromContext(ctx) == nil:
		return errors.New("the context is not a handler's")
	case ex == nil && len(metadata.ValueFromIncomingContext(ctx, KeyHeader)) > 0:
		return errors.New("the call has a key, but no guard has claimed it")
	case ex == nil:
		return nil
	case ex.claim == nil:
		return errors.New("a reconciler gives its answer as a Verdict")
	}
	c := ex.call
	data := ex.encode(resp, nil)
	// Noted first, since even a write that seems to fail may be committed.
	ex.claim.commits.add(data)
	return tx.Complete(ctx, c.id, ex.claim.owner, data, c.policy.ttl)
}

// commits is the records that a handler has passed to its transactions.
type commits struct {
	mu      sync.Mutex
	records [][]byte
}

func (cs *commits) add(record []byte) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.records = append(cs.records, record)
}

// has reports whether rec is one of them.
func (cs *commits) has(rec store.Record) bool {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return rec.State == store.Done && slices.ContainsFunc(cs.records, func(r []byte) bool { return bytes.Equal(r, rec.Data) })
}

// last returns nil if there are none.
func (cs *commits) last() []byte {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if len(cs.records) == 0 {
		return nil
	}
	return cs.records[len(cs.records)-1]
}

// sendCommitted gives the caller the answer that its handler committed.
// returned is what the handler returned, for an answer too large to store.
func (ex *execution) sendCommitted(record []byte, returned any, end ending) (any, error) {
	c := ex.call
	c.flight.answer = record
	a, err := decodeAnswer(c.g.keys, c.id, record, c.policy.maxAnswer)
	if a.lost && end.status == nil {
		return ex.send(returned, end, record)
	}
	if a.lost {
		err = errNotKept
	}
	var m proto.Message
	if err == nil {
		m, err = c.decodeResponse(&a)
	}
	if err != nil {
		return c.refuse(resultLost, err)
	}
	sendMetadata(c.ctx, a.header, a.trailer)
	c.report(Event{Decision: Executed, Final: true, Why: "the handler committed its answer", Size: len(record)})
	return asGoValue(m), nil
}

// commitInDoubt is for when the store cannot say whether a handler's
// transaction committed. It reports whether that could make what the handler
// returned untrue.
func (ex *execution) commitInDoubt(returned any, end ending) bool {
	c := ex.call
	record := ex.claim.commits.last()
	if record == nil || end.decision == LeftUnknown {
		return false
	}
	m, ok := asMessage(returned)
	a, err := decodeAnswer(c.g.keys, c.id, record, c.policy.maxAnswer)
	if !ok || end.status != nil || err != nil {
		return true
	}
	completed := m.ProtoReflect().New().Interface()
	return a.lost || proto.Unmarshal(a.payload, completed) != nil || !proto.Equal(completed, m)
}
