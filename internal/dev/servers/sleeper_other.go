//go:build !linux

package servers

import "time"

// Sleeper lets one goroutine at a time sleep until a moment, as exactly as Go's timers allow.
type Sleeper struct{ closed chan struct{} }

// NewSleeper returns a sleeper, which must be closed.
func NewSleeper() (*Sleeper, error) { return &Sleeper{make(chan struct{})}, nil }

// Until sleeps until t. It reports false if Close has cut that short.
func (s *Sleeper) Until(t time.Time) bool {
	if time.Until(t) <= 0 {
		return true
	}
	select {
	case <-time.After(time.Until(t)):
		return true
	case <-s.closed:
		return false
	}
}

// Close wakes the goroutine that is sleeping, if there is one.
func (s *Sleeper) Close() { close(s.closed) }
