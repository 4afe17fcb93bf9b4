package redisstore_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

func setFull(t *testing.T, r *servers.Redis) {
	t.Helper()
	must(t, r.Do("CONFIG", "SET", "maxmemory", 1).Err())
}

func TestFullServerRefusesOnlyNewClaims(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		s := open(t, connect(t, r.Addr))
		ids, claim := make([]store.ID, 3), newClaim()
		for i := range ids {
			ids[i] = random()
			expectWrite(t, s, ids[i], none, claim)
		}
		setFull(t, r)

		id := random()
		if _, err := s.Put(t.Context(), id, none, claim); !errors.Is(err, store.ErrNotWritten) {
			t.Errorf("a new claim gave %v", err)
		}
		expectGet(t, s, id, store.Record{})

		for i, last := range []store.Record{newRelease(), newAnswer(10), newAnswer(batch.Large - 1)} {
			renewal := newClaim()
			expectPut(t, s, ids[i], none, newClaim(), claim)
			expectWrite(t, s, ids[i], claim.Version, renewal)
			expectWrite(t, s, ids[i], renewal.Version, last)
			expectPut(t, s, ids[i], none, newClaim(), last)
			expectWrite(t, s, random(), claim.Version, last) // Its record has vanished.
		}
		if got := scanAll(t, s); len(got) != 6 {
			t.Errorf("a scan found %d records, want 6", len(got))
		}
	})
}

// The copy that a full server refuses says nothing about one still on its way.
func TestResentClaimOnAFullServerStaysInDoubt(t *testing.T) {
	s, p, r := proxied(t, &redis.Options{ReadTimeout: time.Second})
	setFull(t, r)
	id, claim := random(), newClaim()
	held := p.HoldNextRequest(redisKey(id))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := s.Put(ctx, id, none, claim); !redis.IsOOMError(err) || errors.Is(err, store.ErrNotWritten) {
		t.Errorf("Put gave %v", err)
	}
	must(t, r.Do("CONFIG", "SET", "maxmemory", 0).Err())
	must(t, held.Deliver())
	expectGet(t, s, id, claim)
}

// A server can refuse every write and still serve reads.
func TestServerThatRefusesWrites(t *testing.T) {
	for reply, refuse := range map[string]func(*testing.T, *servers.Redis) (undo []any){
		"NOREPLICAS": func(t *testing.T, r *servers.Redis) []any {
			must(t, r.Do("CONFIG", "SET", "min-replicas-to-write", 1).Err())
			return []any{"CONFIG", "SET", "min-replicas-to-write", 0}
		},
		"READONLY": func(t *testing.T, r *servers.Redis) []any {
			gone := servertest.Redis(t)
			gone.Kill()
			host, port, _ := net.SplitHostPort(gone.Addr)
			must(t, r.Do("REPLICAOF", host, port).Err())
			return []any{"REPLICAOF", "NO", "ONE"}
		},
		"MISCONF": func(t *testing.T, r *servers.Redis) []any {
			// A snapshot cannot take the place of a directory.
			dir, err := r.Do("CONFIG", "GET", "dir").StringSlice()
			must(t, err)
			must(t, os.Mkdir(filepath.Join(dir[1], "dump.rdb"), 0o700))
			must(t, r.Do("CONFIG", "SET", "save", "3600 1").Err())
			must(t, r.Do("BGSAVE").Err())
			waitUntil(t, "the snapshot has failed", func() bool {
				status, _ := r.Info("rdb_last_bgsave_status")
				return status == "err"
			})
			return []any{"CONFIG", "SET", "save", ""}
		},
	} {
		t.Run(reply, func(t *testing.T) {
			eachServer(t, func(t *testing.T, r *servers.Redis) {
				stores := []store.Store{open(t, connect(t, r.Addr))}
				done, running, free, answer, claim, release := random(), random(), random(), newAnswer(10), newClaim(), newRelease()
				expectWrite(t, stores[0], done, none, answer)
				expectWrite(t, stores[0], running, none, claim)
				expectWrite(t, stores[0], free, none, release)
				undo := refuse(t, r)
				if reply != "READONLY" {
					stores = append(stores, open(t, connect(t, r.Addr)))
				}

				for _, s := range stores {
					expectPut(t, s, done, none, newClaim(), answer)
				}
				expectPut(t, stores[0], running, none, newClaim(), claim)
				concurrently(32, func(i int) {
					id, old := random(), none
					if i == 0 {
						id, old = free, release.Version
					}
					if _, err := stores[0].Put(t.Context(), id, old, newClaim()); !errors.Is(err, store.ErrNotWritten) || !strings.Contains(err.Error(), reply) {
						t.Errorf("a claim gave %v", err)
					}
				})

				must(t, r.Do(undo...).Err())
				for _, s := range stores {
					expectWrite(t, s, random(), none, newClaim())
				}
			})
		})
	}
}

func TestStoreStartsOnAFullServer(t *testing.T) {
	eachServer(t, func(t *testing.T, r *servers.Redis) {
		setFull(t, r)
		s := open(t, connect(t, r.Addr))
		must(t, r.Do("CONFIG", "SET", "maxmemory", 0).Err())
		expectWrite(t, s, random(), none, newClaim())
	})
}
