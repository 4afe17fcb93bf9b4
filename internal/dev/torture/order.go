package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// An abandoned order is sent once, by a client that never returns. This file has its handler.
// All its entries are in one history, so that the ledger shows the order of its effects.

// orderEffect is a step of an order, or an undo. It is an entry's Item.
type orderEffect uint32

const (
	reserve orderEffect = iota
	charge
	ship
	refund
	release
)

// orderPaths has the name by which an operator knows each effect.
var orderPaths = [...]string{reserve: "reserve", charge: "charge", ship: "ship", refund: "charge%undo", release: "reserve%undo"}

func (e orderEffect) String() string { return orderPaths[e] }

// repeatable reports an effect whose supplier ignores a second request with the same ID.
func (e orderEffect) repeatable() bool { return e == reserve || e == release }

// orderKind is what an order meets on its way.
type orderKind int32

const (
	shippable orderKind = iota
	unshippable
	// soldOutAtFirst fails outside any step, in the first run that gets that far. A later run
	// would go on to ship.
	soldOutAtFirst
	// soldOutLater fails there in the second run, when the first may have shipped.
	soldOutLater
	// unshippableByHand has a charge and a refund that can be neither repeated nor looked up.
	unshippableByHand
	orderKinds
)

func (k orderKind) needsOperatorFor(e orderEffect) bool {
	return k == unshippableByHand && (e == charge || e == refund)
}

// orderPoint is where a resumed run waits for its server to be killed. The zero value is nowhere.
type orderPoint struct {
	effect orderEffect
	moment moment
}

// order is an abandoned order's request.
type order struct {
	id    opID
	kind  orderKind
	parks orderPoint
}

func (o order) key() string { return "abandoned-" + strconv.FormatUint(uint64(o.id), 10) }

func (o order) request() *testpb.Request {
	return &testpb.Request{Amount: o.id.order(), Numbers: []int32{int32(o.kind), int32(o.parks.effect), int32(o.parks.moment)}}
}

func orderIn(req *testpb.Request) order {
	n := req.GetNumbers()
	return order{opOf(req.GetAmount(), 0), orderKind(n[0]), orderPoint{orderEffect(n[1]), moment(n[2])}}
}

// maxTroubles bounds an order's scripted failures, and so the backoff that the run must wait out.
const maxTroubles = 2

var (
	errCannotShip  = status.Error(codes.FailedPrecondition, "the order cannot be shipped")
	errRateLimited = status.Error(codes.ResourceExhausted, "slow down")
)

// encrypted lets the guard keep requests.
var encrypted = idempotency.WithEncryption([]byte("0123456789abcdef0123456789abcdef"))

func resuming(s *service) []idempotency.Option {
	return []idempotency.Option{
		idempotency.WithMaxAbandoned(maxUnfinished),
		idempotency.WithResume(func(ctx context.Context, _ string, req *testpb.Request) (*testpb.Response, error) {
			run := orderRun{s, orderIn(req), s.recorder.newCall()}
			run.note(entry{Kind: reran})
			return run.checkout(ctx)
		}),
	}
}

// Off is the method of abandoned orders. One that is to be parked leaves all its work to the servers.
func (s *service) Off(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	run := orderRun{s, orderIn(req), visitFrom(ctx).call}
	if run.parks != (orderPoint{}) {
		return nil, idempotency.OutcomeUnknown(errScriptedDoubt)
	}
	return run.checkout(ctx)
}

// orderRun is one run of an order's handler.
type orderRun struct {
	*service
	order
	call callID
}

func (r orderRun) checkout(ctx context.Context) (*testpb.Response, error) {
	if err := r.take(ctx, reserve, r.undoneBy(release)); err != nil {
		return nil, err
	}
	if err := r.take(ctx, charge, r.undoneBy(refund)); err != nil {
		return nil, err
	}
	checks := r.note(entry{Kind: checkedStock}).count(checkedStock)
	if r.kind == soldOutAtFirst && checks == 1 || r.kind == soldOutLater && checks == 2 {
		return nil, errCannotShip
	}
	return &testpb.Response{}, r.take(ctx, ship)
}

func (r orderRun) take(ctx context.Context, e orderEffect, opts ...idempotency.Option) error {
	_, err := idempotency.Step(ctx, e.String(), func(ctx context.Context) (bool, error) {
		return true, r.perform(ctx, e)
	}, append(opts, r.recovery(e)...)...)
	return err
}

func (r orderRun) undoneBy(e orderEffect) idempotency.Option {
	return idempotency.WithUndo(func(ctx context.Context, _ bool) error {
		err := r.perform(ctx, e)
		if r.broken == breakIgnoredUndo {
			return nil
		}
		return err
	}, r.recovery(e)...)
}

func (r orderRun) recovery(e orderEffect) []idempotency.Option {
	switch {
	case e.repeatable():
		return rerunning(r.service)
	case r.kind.needsOperatorFor(e):
		return nil
	}
	return []idempotency.Option{idempotency.WithReconcile(func(ctx context.Context, _ *testpb.Request) (idempotency.Verdict, error) {
		call, _ := idempotency.FromContext(ctx)
		verdict, err := r.bank.askAboutOrder(r.id, e, attemptOf(call))
		must(err)
		return verdict, nil
	})}
}

// perform has the effect, slowly, unless a scripted failure comes first.
func (r orderRun) perform(ctx context.Context, e orderEffect) error {
	trouble := rand.IntN(16)
	switch {
	case trouble == 0 && r.mayFail():
		return idempotency.NotExecuted(errScriptedRefusal)
	case trouble == 1 && r.mayFail():
		return errScriptedDoubt
	case trouble == 2 && e >= refund && r.mayFail():
		return errRateLimited
	}
	r.pause(e, beforeEffect)
	if e == ship && (r.kind == unshippable || r.kind == unshippableByHand) {
		return errCannotShip
	}

	call, _ := idempotency.FromContext(ctx)
	reference, err := strconv.ParseUint(call.ID[:16], 16, 64)
	must(err)
	h := r.note(entry{Kind: paid, Item: uint32(e), Attempt: attemptOf(call), Leg: opID(reference)})
	made, _ := r.bank.effects(h.about(e))
	if !slices.ContainsFunc(made, func(p entry) bool { return p.Call == r.call }) {
		return idempotency.NotExecuted(errors.New("the bank has voided this attempt"))
	}
	r.pause(e, afterEffect)
	if trouble == 3 && r.mayFail() {
		return errScriptedDoubt
	}
	return nil
}

// mayFail uses up one of the order's scripted failures, if it has any left.
func (r orderRun) mayFail() bool {
	return r.parks == orderPoint{} && r.note(entry{Kind: troubled}).count(troubled) <= maxTroubles
}

// pause gives faults time to strike. At the order's point, it lasts until the server is killed.
func (r orderRun) pause(e orderEffect, m moment) {
	time.Sleep(rand.N(lease / 10))
	if r.parks == (orderPoint{e, m}) {
		v := visit{op: r.id, call: r.call, script: script{parks: m}}
		v.reach(r.bank.ledger, m)
	}
}

// note appends an entry of this run's, and returns the order's history.
func (r orderRun) note(e entry) history {
	e.Op, e.Call = r.id, r.call
	must(r.bank.ledger.append(e))
	h, err := r.bank.ledger.history(r.id)
	must(err)
	return h
}

// askAboutOrder is [bank.ask] for one effect of an order.
func (b bank) askAboutOrder(id opID, e orderEffect, attempt attemptID) (idempotency.Verdict, error) {
	if err := b.ledger.append(entry{Op: id, Kind: asked, Item: uint32(e), Attempt: attempt}); err != nil {
		return idempotency.Verdict{}, err
	}
	h, err := b.ledger.history(id)
	if made, _ := b.effects(h.about(e)); len(made) == 0 {
		return idempotency.NothingHappened(), err
	}
	return idempotency.Succeeded(true), err
}

// about returns the payments and questions that concern one effect of an order.
func (h history) about(e orderEffect) history {
	return slices.DeleteFunc(slices.Clone(h), func(x entry) bool { return x.Kind != paid && x.Kind != asked || x.Item != uint32(e) })
}

func (h history) count(kind entryKind) (n int) {
	for _, e := range h {
		if e.Kind == kind {
			n++
		}
	}
	return n
}
