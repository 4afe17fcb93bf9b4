package rig

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// MaxWait bounds a wait that only a fault can make long.
const MaxWait = time.Minute

// Eventually polls until holds returns true, and fails the test after MaxWait.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > MaxWait {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// InBackground runs fn in a goroutine, and delivers its result.
func InBackground[T any](fn func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- fn() }()
	return done
}

// Must is for set-up that cannot fail.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// WantEqual fails the test unless got and want are deeply equal.
func WantEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// WantText fails the test unless got, when printed, contains every part.
func WantText(t testing.TB, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			t.Fatalf("%q is missing from: %v", part, got)
		}
	}
}

// WantNoText fails the test if got contains any part.
func WantNoText(t testing.TB, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(got, part) {
			t.Fatalf("%q must not be in: %q", part, got)
		}
	}
}

// List is a list that goroutines may add to.
type List[T any] struct {
	mu    sync.Mutex
	items []T
}

// Add appends item.
func (j *List[T]) Add(item T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, item)
}

// All returns a copy of the items.
func (j *List[T]) All() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}
