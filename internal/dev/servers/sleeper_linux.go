package servers

import (
	"os"
	"syscall"
	"time"
	"unsafe"
)

// Sleeper lets one goroutine at a time sleep until an exact moment. On Linux, Go's own timers
// can be a millisecond late, which would double a delay of one. This waits on a timerfd instead.
type Sleeper struct {
	timer *os.File
	raw   syscall.RawConn
}

// NewSleeper returns a sleeper, which must be closed.
func NewSleeper() (*Sleeper, error) {
	const clockMonotonic = 1
	fd, _, errno := syscall.RawSyscall(syscall.SYS_TIMERFD_CREATE, clockMonotonic, syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if errno != 0 {
		return nil, os.NewSyscallError("timerfd_create", errno)
	}
	timer := os.NewFile(fd, "timerfd")
	raw, err := timer.SyscallConn()
	return &Sleeper{timer, raw}, err
}

// Until sleeps until t. It reports false if Close has cut that short.
func (s *Sleeper) Until(t time.Time) bool {
	if time.Until(t) <= 0 {
		return true
	}
	// Read calls the function again each time that the timer fires, until it returns true.
	return s.raw.Read(func(fd uintptr) bool {
		wait := time.Until(t)
		if wait <= 0 {
			return true
		}
		spec := struct{ interval, value syscall.Timespec }{value: syscall.NsecToTimespec(int64(wait))}
		// This fails only for a bad descriptor or a negative time.
		_, _, _ = syscall.RawSyscall6(syscall.SYS_TIMERFD_SETTIME, fd, 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
		return false
	}) == nil
}

// Close wakes the goroutine that is sleeping, if there is one.
func (s *Sleeper) Close() { _ = s.timer.Close() }
