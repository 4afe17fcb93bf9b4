package pgstore_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// queuedContext closes queued when a Put first waits on it.
type queuedContext struct {
	context.Context
	once   sync.Once
	queued chan struct{}
}

func (c *queuedContext) Done() <-chan struct{} {
	c.once.Do(func() { close(c.queued) })
	return c.Context.Done()
}

func TestWritesOfHeldKeysOvertakeClaims(t *testing.T) {
	t.Parallel()
	st, _ := fresh(t)
	renewedID, toRenew := claim(t, st)
	savedID, toSave := claim(t, st)
	releasedID, toRelease := claim(t, st)

	batches, resume := make(chan []store.Record, 16), make(chan struct{})
	st.OnPuts(func(records []store.Record) {
		batches <- records
		<-resume
	})
	var puts sync.WaitGroup
	start := func(id store.ID, old store.Version, next store.Record) <-chan struct{} {
		ctx := &queuedContext{Context: t.Context(), queued: make(chan struct{})}
		puts.Go(func() {
			if got, err := st.Put(ctx, id, old, next); err != nil || !got.Is(next) {
				t.Errorf("Put: got %+v, %v, want %+v", got, err, next)
			}
		})
		return ctx.queued
	}
	start(random(), store.Version{}, held())
	<-batches
	for range 600 {
		<-start(random(), store.Version{}, held())
	}
	<-start(renewedID, toRenew.Version, renewed(toRenew))
	<-start(savedID, toSave.Version, done("answer"))
	<-start(releasedID, toRelease.Version, released(toRelease))
	close(resume)
	puts.Wait()

	next := <-batches
	for i, want := range []store.Record{renewed(toRenew), done("answer"), released(toRelease)} {
		if !next[i].Is(want) {
			t.Errorf("write %d of the next batch is %+v, want %+v", i, next[i], want)
		}
	}
}

func TestLargeSaveDoesNotWaitForLargeReads(t *testing.T) {
	t.Parallel()
	st, _ := fresh(t)
	id, rec := claim(t, st)
	st.UseAllSlowConns()
	answer := put(t, st, id, rec.Version, done(strings.Repeat("a", batch.Large+1)))
	// A renewal that finds the answer reads it with the same priority.
	if got, err := st.Put(t.Context(), id, rec.Version, renewed(rec)); err != nil || !got.Is(answer) {
		t.Errorf("the renewal found a record of %d bytes, %v", len(got.Data), err)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := st.Get(ctx, id); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a large read got %v, though its connections are all in use", err)
	}
}
