package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store/memstore"
)

func TestHandlerFindsOnlyTheMetadataOfOuterMiddleware(t *testing.T) {
	guard := idemhttp.Middleware(must(idempotency.New(memstore.New(), idempotency.HeaderScope("X-User"))))
	s := serve(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			guard(next).ServeHTTP(w, r.WithContext(metadata.NewIncomingContext(r.Context(), metadata.Pairs("tenant", "t1"))))
		})
	}, func(w http.ResponseWriter, r *http.Request) {
		md, _ := metadata.FromIncomingContext(r.Context())
		call, _ := idempotency.FromContext(r.Context())
		fmt.Fprint(w, map[string][]string(md), grpc.ServerTransportStreamFromContext(r.Context()), " ", call.Scope, ".")
	})
	s.want(s.send("POST /", "", "Cookie", "a=b", "X-User", "u1", "Idempotency-Key", ""), 200, "map[tenant:[t1]] <nil> .", 1)
	s.want(s.send("POST /", "", "Cookie", "a=b", "X-User", "u1"), 200, "map[tenant:[t1]] <nil> u1.", 2)
}

func TestAStepsReconcilerGetsTheWholeBodyEachTime(t *testing.T) {
	bodies := make(chan string, 2)
	reconcile := idempotency.WithReconcile(func(_ context.Context, r *http.Request) (idempotency.Verdict, error) {
		bodies <- string(must(io.ReadAll(r.Body)))
		return idempotency.Succeeded("found"), nil
	})
	var effects atomic.Int32
	s := serve(t, guarded(idemhttp.WithPolicy(idempotency.WithRerun())), func(w http.ResponseWriter, r *http.Request) {
		// Both steps break in the first run, so the second asks about both.
		var begun, ended sync.WaitGroup
		begun.Add(2)
		for _, name := range []string{"a", "b"} {
			ended.Go(func() {
				_, _ = idempotency.Step(r.Context(), name, func(context.Context) (string, error) {
					effects.Add(1)
					begun.Done()
					begun.Wait()
					return "", errors.New("timeout")
				}, reconcile)
			})
		}
		ended.Wait()
		w.WriteHeader(http.StatusCreated)
	})
	s.want(s.send("POST /", "order 17"), 500, "OUTCOME_UNKNOWN", 1)
	s.want(s.send("POST /", "order 17"), 201, "", 2)
	if got := []string{<-bodies, <-bodies}; effects.Load() != 2 || !slices.Equal(got, []string{"order 17", "order 17"}) {
		t.Errorf("there were %d effects, and the reconciler got %q", effects.Load(), got)
	}
}
