// Package wait has the ways in which this module waits on a context.
package wait

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// Sleep waits for d. It returns ctx's error if ctx has ended, however short d is.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Err is ctx.Err, and also covers the moment in which a socket or a peer has
// noticed the deadline and the context's own timer has not.
func Err(ctx context.Context) error {
	err := ctx.Err()
	if deadline, ok := ctx.Deadline(); err == nil && ok && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return err
}

// For runs fn, which may not heed ctx, and stops waiting for it when ctx ends.
// fn then goes on alone, and its result is dropped. If fn panics or calls
// [runtime.Goexit], For returns an error.
func For[T any](ctx context.Context, fn func() (T, error)) (T, error) {
	var value T
	done := make(chan error, 1)
	go func() {
		err := ErrGoexit
		defer func() { done <- err }()
		err = Recover(func() (err error) {
			value, err = fn()
			return err
		})
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}

// ErrGoexit stands for the result of a function that called [runtime.Goexit].
var ErrGoexit = errors.New("the store's driver, or a hook on it, ended its goroutine")

// Recover runs fn, and returns a panic in it as an error. It is for calls into a
// driver, whose hooks are the user's code. The error does not wrap the panic's
// value, which says nothing about whether fn had its effect.
func Recover(fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
	}()
	return fn()
}
