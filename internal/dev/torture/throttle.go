package main

import (
	"context"
	"runtime"
	"time"
)

// throttle holds the clients back while this process is short of CPU. It also
// runs the proxies, so otherwise a burst of retries could make every store call
// time out, which causes more retries, long after the fault is over.
type throttle chan struct{}

const (
	// The throttle lets in up to perTick attempts for each tick that is on time.
	tick    = 2 * time.Millisecond
	perTick = 32
	// lateness is how long a tick may take before the process counts as behind.
	lateness = 10 * time.Millisecond
)

// run admits attempts until ctx ends.
func (t throttle) run(ctx context.Context) {
	for ctx.Err() == nil {
		start := time.Now()
		time.Sleep(tick)
		runtime.Gosched() // A timer's goroutine would jump the queue that is being measured.
		n := perTick
		if time.Since(start) > lateness {
			n = 1
		}
		for range min(n, cap(t)-len(t)) {
			t <- struct{}{}
		}
	}
}

func (t throttle) pass(ctx context.Context) {
	select {
	case <-t:
	case <-ctx.Done():
	}
}
