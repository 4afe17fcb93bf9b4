// Package idemtest tests handlers that run under an idempotency guard, with no
// gRPC server and no waiting for leases.
//
// [Call] makes one keyed call. [Verify] takes a handler through duplicates, a lost
// response, crashes and a client that never returns. [Tx] stands in for a database's transaction.
package idemtest

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// Server says how a handler is guarded. The zero Server has the default policy.
type Server struct {
	// Method is the full name, "/pkg.Service/Method". Give it so that ForMethod and
	// the .proto file's policy apply. The default is "/idemtest/Call".
	Method string
	// Options are those that the real server gives to [idempotency.New].
	Options []idempotency.Option
	// Store keeps the records, in the scope "shared". Nil is a new, empty memstore.
	// A handler that passes a real transaction to Complete needs its real pgstore.
	Store store.Store
}

// Call calls handler with a key, as s would, and returns what a client would get.
// It returns once the answer is saved. Two calls are duplicates if they have the
// same key and s.Store. The handler gets ctx's values and incoming metadata,
// and its own copy of a protobuf request.
//
// Unless Req and Resp are both protobuf messages, the call goes through
// [idempotency.Do], as a queue consumer's does.
func Call[Req, Resp any](ctx context.Context, s Server, key string, handler func(context.Context, Req) (Resp, error), req Req) (resp Resp, err error) {
	s = s.withDefaults()
	guard, err := s.newGuard(s.Store)
	if err != nil {
		return resp, err
	}
	defer func() {
		if closeErr := closeGuard(ctx, guard); closeErr != nil {
			err = closeErr
		}
	}()
	return invoke(withStore(ctx, s.Store), guard, s.Method, key, handler, req)
}

func (s Server) withDefaults() Server {
	s.Method = cmp.Or(s.Method, "/idemtest/Call")
	if s.Store == nil {
		s.Store = memstore.New()
	}
	return s
}

func (s Server) newGuard(st store.Store, more ...idempotency.Option) (*idempotency.Guard, error) {
	quiet := []idempotency.Option{idempotency.WithLogger(slog.New(slog.DiscardHandler))}
	return idempotency.New(unlisted{st}, idempotency.SharedScope, slices.Concat(quiet, s.Options, more)...)
}

// unlisted is a store whose scans find nothing. So a guard resumes only the call that a trial
// gives it, and never another trial's, or another test's in the same database.
type unlisted struct{ store.Store }

// Scan implements [store.Store].
func (unlisted) Scan(context.Context, store.Query) (store.Page, error) { return store.Page{}, nil }

// closeGuard waits for the guard's saves.
func closeGuard(ctx context.Context, guard *idempotency.Guard) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	if err := guard.Close(ctx); err != nil {
		return fmt.Errorf("idemtest: the call's outcome was not saved: %w", err)
	}
	return nil
}

func invoke[Req, Resp any](ctx context.Context, guard *idempotency.Guard, method, key string, handler func(context.Context, Req) (Resp, error), req Req) (resp Resp, _ error) {
	m, protoReq := policy.AsMessage(req)
	if protoReq {
		// A server decodes each call's request afresh, so a handler may change it.
		if clone, ok := policy.AsGoValue(proto.Clone(m)).(Req); ok {
			req = clone
		}
	}
	if _, protoResp := policy.AsMessage(resp); !protoReq || !protoResp {
		scope, _ := idempotency.SharedScope(ctx) // never fails
		op := idempotency.Operation{Scope: scope, Name: method, Key: key, Request: req}
		return idempotency.Do(ctx, guard, op, func(ctx context.Context) (Resp, error) { return handler(ctx, req) })
	}

	md, _ := metadata.FromIncomingContext(ctx)
	md = metadata.Join(md)
	md.Set(idempotency.KeyHeader, key)
	got, err := guard.UnaryServerInterceptor()(metadata.NewIncomingContext(ctx, md), req, &grpc.UnaryServerInfo{FullMethod: method},
		func(ctx context.Context, _ any) (any, error) { return handler(ctx, req) })
	if err != nil {
		return resp, err
	}
	resp, ok := got.(Resp)
	if !ok {
		return resp, fmt.Errorf("idemtest: the answer of %s is a %T, and the handler returns a %T", method, got, resp)
	}
	return resp, nil
}
