package client

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/idempotency/idempotency/internal/wire"
)

// A generated key is a version 7 UUID whose first six bits are dateMark. In any
// other such UUID those are zero until the year 2109, so a caller's own key is
// never taken for one of these. The 42 bits that follow are the Unix milliseconds
// of its first use, and 74 more are random.
const (
	dateMark = 0b110100
	dateBits = 42
)

func datedKey(random uuid.UUID, date time.Time) string {
	stamp := dateMark<<dateBits | uint64(date.UnixMilli())&(1<<dateBits-1)
	binary.BigEndian.PutUint64(random[:], stamp<<16|0x7000|binary.BigEndian.Uint64(random[:])&0x0fff)
	random[8] = random[8]&0x3f | 0x80 // the variant
	return random.String()
}

// clockOf returns the clock of a key that is being resumed, or nil if the key is
// the caller's own.
func clockOf(key string) *clock {
	canonical, _ := wire.ParseKey(key)
	id, err := uuid.Parse(canonical)
	stamp := binary.BigEndian.Uint64(id[:]) >> 16
	if err != nil || id.Version() != 7 || stamp>>dateBits != dateMark {
		return nil
	}
	return &clock{first: time.UnixMilli(int64(stamp & (1<<dateBits - 1)))}
}

// clock knows when a generated key may first have reached a server. A nil clock
// is that of a caller's own key.
type clock struct {
	mu    sync.Mutex
	first time.Time // zero until then
	sends int
}

// age returns the value of [wire.AgeHeader], or "" if none is due.
func (c *clock) age() string {
	if c == nil {
		return ""
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.first.IsZero() {
		return ""
	}
	// A date in the future is from a clock that is at least that far out.
	return wire.FormatAge(time.Since(c.first).Abs())
}

// sent notes an attempt that left at the given time, or just after.
func (c *clock) sent(at time.Time) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sends++
	if c.first.IsZero() {
		c.first = at
	}
}

// afterFirst corrects the clock after what would have been a first attempt, made
// at start. A server may have got it unseen, or have said that it did not run.
func (c *clock) afterFirst(start time.Time, reachedServer, didNotRun bool) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case didNotRun && c.sends == 1:
		c.first, c.sends = time.Time{}, 0
	case reachedServer && c.sends == 0:
		c.first = start
	}
}
