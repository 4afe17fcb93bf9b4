package main

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// steps has as its baseline the textbook design, which claims and completes each step as it does the call.
func (b *bench) steps() {
	for _, on := range []backend{onRedis, onPostgres} {
		for _, n := range []int{3, 10} {
			for _, names := range []string{"repeated", "new"} {
				name, l := fmt.Sprintf("%s, %d steps, %s names", on, n, names), load{on: on, via: distant, steps: n, serve: workflow(names == "new")}
				b.writes(name, l)
				b.rates(name+", 1 ms away", l, 1, 64)
			}
		}
		b.writes(string(on)+", 3 steps with WithRerun", load{on: on, steps: 3, serve: workflow(false, idempotency.WithRerun())})
	}
}

type effect = func(context.Context) (*testpb.Response, error)

// stepper takes a step of the call that ctx belongs to.
type stepper func(ctx context.Context, name string, fn effect, opts ...idempotency.Option) (*testpb.Response, error)

func (r *rig) stepper(s side) (grpc.UnaryServerInterceptor, stepper) {
	if s == library {
		return r.interceptor(s), idempotency.Step[*testpb.Response]
	}
	t := r.textbook()
	return t.intercept, func(ctx context.Context, name string, fn effect, _ ...idempotency.Option) (*testpb.Response, error) {
		return t.unary(ctx, sentKey(ctx)+"/"+name, nil, func() (*testpb.Response, error) { return fn(ctx) })
	}
}

func (r *rig) effect(ctx context.Context) (*testpb.Response, error) {
	return r.answer(usualResponse)(ctx, nil)
}

// workflow is a handler that takes its steps one after another. With newNames, no two calls name a step alike.
func workflow(newNames bool, opts ...idempotency.Option) transport {
	return func(r *rig, l load, s side) caller {
		var calls atomic.Int64
		intercept, step := r.stepper(s)
		return l.through(r, intercept, func(ctx context.Context, _ *testpb.Request) (resp *testpb.Response, err error) {
			prefix := "step "
			if newNames {
				prefix = "item " + strconv.FormatInt(calls.Add(1), 10) + ", step "
			}
			for i := 0; i < l.steps && err == nil; i++ {
				resp, err = step(ctx, prefix+strconv.Itoa(i), r.effect, opts...)
			}
			return resp, err
		})
	}
}
