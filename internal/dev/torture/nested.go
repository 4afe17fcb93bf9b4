package main

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// A nested operation's handler has no effect of its own. It pays for some items
// through the fleet's downstream method, and leaves their keys to the client
// interceptor. Each such key is a leg: an operation of its own in the ledger,
// which meets the same faults as any other.

const itemsPerOrder = 3

// shape is how a handler makes its downstream calls.
type shape uint8

const (
	inLoop shape = iota
	allEqual
	freshlyStamped
	allAtOnce
	shapes
)

var shapeRows = [shapes]row{rowRerunLoop, rowRerunEqual, rowRerunStamped, rowRerunAtOnce}

// shapeOf changes more slowly than an order's policy, so that each shape comes.
func shapeOf(op opID) shape { return shape(op.order() / 12 % int64(shapes)) }

// item is what the handler's call number i pays for.
func (s shape) item(i int) uint32 {
	if s == allEqual {
		return 0
	}
	return uint32(i)
}

// mayBeUnsure reports whether a rerun may be unable to tell which earlier calls
// it repeats, and so be refused.
func mayBeUnsure(op opID) bool { return shapeOf(op) == freshlyStamped || shapeOf(op) == allAtOnce }

// legOf names a downstream key. The leg's scope is the operation that it serves.
func legOf(parent opID, key string) opID {
	return opID(crc32.ChecksumIEEE([]byte(key))|1)<<32 | parent
}

// parent is the operation that a leg serves, and for any other, itself.
func (id opID) parent() opID { return opID(uint32(id)) }

// calledOff is the operator's answer for a nested operation that is stuck halfway.
var calledOff = answer{codes.Aborted, "called off by the operator"}

// askAboutLegs finds a success if every item has been paid for, since a caller
// may have been given that answer by a server that then failed to save it.
func (b bank) askAboutLegs(op opID, _ attemptID) (idempotency.Verdict, error) {
	h, err := b.ledger.history(op)
	if err != nil {
		return idempotency.Verdict{}, err
	}
	effects, err := b.legEffects(h)
	if len(effects) != itemsPerOrder {
		return calledOff.verdict(), err
	}
	return answerToAll(effects).verdict(), err
}

// legs returns the first order under each of an operation's downstream keys.
func (h history) legs() []entry {
	var legs []entry
	for _, e := range h {
		if e.Kind == ordered && !slices.ContainsFunc(legs, func(first entry) bool { return first.Leg == e.Leg }) {
			legs = append(legs, e)
		}
	}
	return legs
}

// legEffects returns the payments of an operation's legs, each with its item.
func (b bank) legEffects(h history) ([]entry, error) {
	var effects []entry
	for _, order := range h.legs() {
		own, err := b.ledger.history(order.Leg)
		if err != nil {
			return nil, err
		}
		made, _ := b.effects(own)
		for _, effect := range made {
			effect.Item = order.Item
			effects = append(effects, effect)
		}
	}
	return effects, nil
}

// dialFleet returns a connection that spreads calls over all the servers.
func dialFleet(addrs []string) (*grpc.ClientConn, error) {
	var state resolver.State
	for _, addr := range addrs {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: addr})
	}
	fleet := manual.NewBuilderWithScheme("fleet")
	fleet.InitialState(state)
	return dial("fleet:///downstream", grpc.WithResolvers(fleet),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithUnaryInterceptor(idempotency.RetryClientInterceptor(retry.WithMax(2))))
}

func (s *service) Required(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	// A handler that is safe to rerun gives the same answer on every run.
	if v := visitFrom(ctx); v.script.ending == failsAfterEffect {
		v.script.ending = succeeds
	}
	return s.handle(ctx, s.payForItems)
}

func (s *service) ByField(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	v := visitFrom(ctx)
	must(s.bank.ledger.append(entry{Op: v.op.parent(), Kind: ordered, Call: v.call, Leg: v.op, Item: uint32(req.GetAmount())}))
	return s.handle(ctx, s.pay)
}

// payForItems passes downstream errors up as they are.
func (s *service) payForItems(ctx context.Context, v *visit) (answer, error) {
	if err := v.script.errBeforeEffect(); err != nil {
		return answer{}, err
	}
	if call, _ := idempotency.FromContext(ctx); call.Attempt > 1 {
		must(s.bank.ledger.append(v.entry(reran)))
	}
	if s.broken == breakLostContext {
		ctx = context.Background()
	}
	ctx = metadata.AppendToOutgoingContext(ctx, callerHeader, strconv.FormatUint(uint64(v.op), 10), scriptHeader, "0")
	ctx, cancel := context.WithTimeout(ctx, 4*lease)
	defer cancel()

	how, receipts, errs := shapeOf(v.op), make([]string, itemsPerOrder), make([]error, itemsPerOrder)
	var calls sync.WaitGroup
	for i := range itemsPerOrder {
		req := &testpb.Request{Amount: int64(how.item(i))}
		if how == freshlyStamped {
			req.SentAt = timestamppb.New(time.Now())
		}
		calls.Go(func() {
			resp, err := s.downstream.ByField(ctx, req)
			receipts[i], errs[i] = resp.GetReceipt(), err
		})
		if how != allAtOnce {
			calls.Wait()
			if errs[i] != nil {
				break
			}
		}
	}
	calls.Wait()
	return answer{codes.OK, joinReceipts(receipts)}, errors.Join(errs...)
}

func joinReceipts(receipts []string) string {
	return strings.Join(slices.Sorted(slices.Values(receipts)), "; ")
}

func answerToAll(effects []entry) answer {
	var receipts []string
	for _, a := range answersTo(effects) {
		receipts = append(receipts, a.receipt)
	}
	return answer{codes.OK, joinReceipts(receipts)}
}

// checkNested makes checks 2 and 5.
func (r *round) checkNested(op *operation, h history) error {
	for _, order := range h.legs() {
		own, err := r.bank.ledger.history(order.Leg)
		if err != nil {
			return err
		}
		r.checkShed(&operation{id: order.Leg, policy: asLeg}, own)
	}
	effects, err := r.bank.legEffects(h)
	if err != nil {
		return err
	}
	r.counts.add(rowNestedKeys, 1)
	r.counts.add(rowLegEffects, len(effects))
	if h.wasRerun() {
		r.counts.add(shapeRows[shapeOf(op.id)], 1)
	}
	if slices.Contains(op.answers, calledOff) {
		r.counts.add(rowCalledOff, 1)
	}
	for _, check := range brokenNestedChecks(shapeOf(op.id), op.answers, effects) {
		r.violate(check, op, fmt.Sprintf("it had the downstream effects %v and gave the answers %v", answersTo(effects), op.answers))
	}
	return nil
}

// brokenNestedChecks holds a nested operation's final answers against its legs' effects.
func brokenNestedChecks(how shape, answers []answer, effects []entry) []row {
	var broken []row
	due := map[uint32]int{}
	for i := range itemsPerOrder {
		due[how.item(i)]++
	}
	overpaid := false
	for _, effect := range effects {
		due[effect.Item]--
		overpaid = overpaid || due[effect.Item] < 0
	}
	if overpaid {
		broken = append(broken, rowDoubleLegs)
	}
	if len(answers) > 1 {
		broken = append(broken, rowTwoAnswers)
	}
	// Two calls that shared a key show here, as one receipt twice.
	if slices.ContainsFunc(answers, func(a answer) bool { return a != calledOff && a != answerToAll(effects) }) {
		broken = append(broken, rowForeignAnswer)
	}
	return broken
}
