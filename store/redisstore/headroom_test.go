package redisstore_test

import (
	"errors"
	"strconv"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

const (
	maxMemory   = 32 << 20
	largeAnswer = 1 << 20
)

func TestLargeAnswersLeaveHeadroom(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		s := open(t, connect(t, r.Addr), redisstore.WithEvictionRisk())
		must(t, r.Do("CONFIG", "SET", "maxmemory", maxMemory).Err())
		first, answer := store.ID(random()), newAnswer(largeAnswer)
		expectWrite(t, s, first, none, answer)

		var err error
		var id store.ID
		claim := newClaim()
		for i := 0; err == nil && i < maxMemory/largeAnswer; i++ {
			id = random()
			expectWrite(t, s, id, none, claim)
			_, err = s.Put(t.Context(), id, claim.Version, answer)
		}
		if !errors.Is(err, store.ErrNotWritten) {
			t.Fatalf("the last large answer gave %v", err)
		}
		info, err := r.Info("used_memory")
		must(t, err)
		if used, _ := strconv.Atoi(info); used < maxMemory*5/8 || used > maxMemory*15/16 {
			t.Errorf("large answers were refused with %d of %d bytes used", used, maxMemory)
		}
		expectGet(t, s, id, claim)
		expectWrite(t, s, id, claim.Version, newAnswer(10))
		expectWrite(t, s, random(), none, newClaim())
		expectWrite(t, s, first, none, answer) // A repeat needs no room.

		must(t, r.Do("CONFIG", "SET", "maxmemory-policy", "allkeys-lru").Err())
		expectWrite(t, s, random(), none, answer)
	})
}

func TestFullServerRefusesLargeAnswersWithoutInfo(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		s := open(t, connect(t, r.Addr), redisstore.WithEvictionRisk())
		must(t, r.Do("ACL", "SETUSER", "default", "-info").Err())
		saved, running, absent, claim := random(), random(), random(), newClaim()
		expectWrite(t, s, saved, none, claim)
		expectWrite(t, s, saved, claim.Version, newAnswer(largeAnswer))
		expectWrite(t, s, running, none, claim)

		setFull(t, r)
		for id, want := range map[store.ID]store.Record{running: claim, absent: {}} {
			if _, err := s.Put(t.Context(), id, claim.Version, newAnswer(largeAnswer)); !errors.Is(err, store.ErrNotWritten) {
				t.Errorf("a large answer gave %v", err)
			}
			expectGet(t, s, id, want)
			expectWrite(t, s, id, claim.Version, newAnswer(10))
		}
	})
}
