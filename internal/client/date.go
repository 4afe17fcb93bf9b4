package client

import (
	"cmp"
	"encoding/binary"
	"slices"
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

// clockOf returns the clock of a key that the caller has given: one that is being resumed,
// or the caller's own.
func clockOf(key string) *clock {
	canonical, _ := wire.ParseKey(key)
	id, err := uuid.Parse(canonical)
	stamp := binary.BigEndian.Uint64(id[:]) >> 16
	if err != nil || id.Version() != 7 || stamp>>dateBits != dateMark {
		return &clock{undated: true}
	}
	return &clock{first: time.UnixMilli(int64(stamp & (1<<dateBits - 1)))}
}

// DateOf returns when a generated key was first used, and the zero time for any other key.
func DateOf(key string) time.Time { return clockOf(key).first }

// clock knows when a key may first have reached a server. An attempt that was refused counts
// too, since a proxy may have sent a copy of it to another server.
type clock struct {
	// undated says that the key is the caller's own, and may have been sent before this call.
	undated bool

	mu    sync.Mutex
	first time.Time // zero until the first attempt
}

// age returns the value of [wire.AgeHeader] for a retry, or "" before the first attempt.
func (c *clock) age() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.first.IsZero() {
		return ""
	}
	// A date in the future is from a clock that is at least that far out.
	return wire.FormatAge(time.Since(c.first).Abs())
}

// ages returns the values of [wire.AgeHeader] for the next attempt, in place of those that
// the call has. A server takes the greatest, so a caller's own age stays.
func (c *clock) ages(given []string) []string {
	switch age := c.age(); {
	case !c.undated:
		return []string{cmp.Or(age, "0")}
	case age == "":
		return given
	default:
		return append(slices.DeleteFunc(slices.Clone(given), func(age string) bool { return age == "0" }), age)
	}
}

// sent notes an attempt that left at the given time, or just after.
func (c *clock) sent(at time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.first.IsZero() || at.Before(c.first) {
		c.first = at
	}
}
