package main

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// operator looks at unknown keys while the servers are stopped, which is check 3.
type operator struct {
	round *round
	conn  *connection
	guard *idempotency.Guard
	ops   map[scopedKey]*operation
	// explained keeps a claim that two audits see from being counted twice.
	explained map[ownerID]bool
}

type scopedKey struct{ scope, key string }

type stage uint8

const (
	beforeReplay stage = iota
	afterReplay
	afterSettling
)

func newOperator(ctx context.Context, r *round) (*operator, error) {
	o := &operator{round: r, ops: map[scopedKey]*operation{}, explained: map[ownerID]bool{}}
	for _, op := range r.ops {
		o.ops[scopedKey{op.id.caller(), op.key}] = op
	}
	var err error
	if o.conn, err = r.backend.direct.connect(ctx); err != nil {
		return nil, err
	}
	if o.guard, err = idempotency.New(o.conn.store, idempotency.SharedScope, idempotency.WithStoreTimeout(patience), encrypted); err != nil {
		o.conn.close()
		return nil, err
	}
	return o, nil
}

// eachUnknown stops at the first error.
func (o *operator) eachUnknown(ctx context.Context, fn func(*operation, idempotency.Entry) error) error {
	for e, err := range o.guard.UnknownKeys(ctx) {
		if err != nil {
			return err
		}
		if policy(e.Method) == byResume { // which is check 8
			continue
		}
		op := o.ops[scopedKey{e.Scope, e.Key}]
		if parent, err := strconv.ParseUint(e.Scope, 10, 32); err == nil && policy(e.Method) == asLeg {
			op = &operation{id: legOf(opID(parent), e.Key), policy: asLeg, key: e.Key}
		}
		if op != nil && e.Step != "" {
			op = &operation{id: stepOf(op.id, stepNamed(e.Step)), policy: asStep, key: e.Key}
		}
		if op == nil {
			return fmt.Errorf("caller %s has the unknown key %q, which is not the first key of any operation", e.Scope, e.Key)
		}
		if err := fn(op, e); err != nil {
			return err
		}
	}
	return nil
}

// audit finds a cause for each unknown key, or a violation.
func (o *operator) audit(ctx context.Context, when stage) error {
	r := o.round
	return o.eachUnknown(ctx, func(op *operation, e idempotency.Entry) error {
		switch {
		case op.policy == bySingle:
			r.violate(rowSingleUnknown, op, "it is unknown, and should never have had a claim")
			return nil
		case when == afterSettling:
			r.violate(rowUnsettled, op, "it is unknown after settling")
			return nil
		case when == afterReplay && !op.needsOperator():
			r.violate(rowUnsettled, op, "it is unknown after a retry that should have settled it")
			return nil
		}
		var id store.ID
		if _, err := hex.Decode(id[:], []byte(e.ID)); err != nil {
			return err
		}
		rec, err := o.conn.store.Get(ctx, id)
		owner := ownerOf(rec.Version)
		// A dead process's last write can land between the listing and this read.
		if err != nil || rec.State != store.Held || o.explained[owner] {
			return err
		}
		o.explained[owner] = true
		h, err := r.bank.ledger.history(op.id)
		if err != nil {
			return err
		}
		firstStep, err := r.bank.ledger.history(stepOf(op.id, 0))
		if err != nil {
			return err
		}
		cause := whyUnknown(h, owner, op.policy, r.fleet.fates)
		if e.Cause == idempotency.CauseUnfinished && op.policy == bySteps && firstStep.count(paid) > 0 {
			cause = rowUnknownUnfinished
		}
		if slices.Contains(unknownRows, cause) {
			r.counts.add(cause, 1)
			if cause == rowUnknownKilled && op.policy == byDefault && len(op.answers) > 0 {
				r.counts.add(rowAnsweredUnknown, 1)
			}
		} else {
			r.violate(cause, op, fmt.Sprintf("its owner %x was not stopped while holding it, and did not end ambiguously", owner))
		}
		return nil
	})
}

// whyUnknown returns the cause that the evidence gives for a lapsed claim.
func whyUnknown(h history, owner ownerID, p policy, fates map[processID]fate) row {
	i := slices.IndexFunc(h, func(e entry) bool { return e.Kind == claimed && e.Owner == owner })
	if i < 0 {
		return rowUnexplained
	}
	call := h[i].Call
	holding := !h.has(letGo, call)
	givenBack := p != byDefault && slices.ContainsFunc(h, func(e entry) bool { return e.Kind == claimed && e.Replaces == owner })
	switch {
	case h.has(shed, call) && !givenBack:
		return rowShedLate
	case h.has(doubted, call):
		return rowUnknownAmbiguous
	case holding && fates[call.Process] == killed:
		return rowUnknownKilled
	case holding && fates[call.Process] == gaveUp:
		return rowUnknownGaveUp
	case givenBack:
		return rowUnknownGivenBack
	default:
		return rowUnexplained
	}
}

// settle gives each unknown key its kind's verdict. What it cannot settle is
// left for the last audit to find.
func (o *operator) settle(ctx context.Context) error {
	r := o.round
	if err := wait.Sleep(ctx, lease); err != nil { // "Nothing happened" needs a second lease of silence.
		return err
	}
	return o.eachUnknown(ctx, func(op *operation, e idempotency.Entry) error {
		find := callKinds[op.policy].verdict
		if find == nil {
			return nil
		}
		verdict, err := find(r.bank, op.id, attemptOf(e.Call))
		if err != nil {
			return err
		}
		err = o.guard.Settle(ctx, e, verdict)
		if err == nil {
			r.counts.add(rowSettled, 1)
		}
		if errors.Is(err, idempotency.ErrNotUnknown) || errors.Is(err, idempotency.ErrTooEarly) {
			return nil
		}
		return err
	})
}
