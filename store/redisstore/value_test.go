package redisstore_test

import (
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
)

const (
	goldenHead   = "V" + "owner-of-16-byte" + "\x00\x00\x00\x00\x00\x00\x01\x02"
	goldenMargin = "\x00\x00\x00\x00\x00\x36\xee\x80" // an hour
)

var goldenVersion = store.Version{Owner: store.Token([]byte("owner-of-16-byte")), Rev: 0x102}

// Servers of different releases share one Redis during a deploy.
func TestValuesKeepTheirLayout(t *testing.T) {
	r := servertest.Redis(t)
	s, data := open(t, connect(t, r.Addr)), []byte("data")
	for want, record := range map[string]store.Record{
		"Ddata":                                  {State: store.Done, TTL: time.Hour, Data: data},
		goldenHead + "H" + goldenMargin + "data": {State: store.Held, Version: goldenVersion, Lease: time.Hour, TTL: 2 * time.Hour, Data: data},
		goldenHead + "R" + goldenMargin + "data": {State: store.Released, Version: goldenVersion, TTL: time.Hour, Data: data},
	} {
		id := random()
		expectWrite(t, s, id, none, record)
		if got, err := r.Do("GET", redisKey(id)).Text(); got != want {
			t.Errorf("Redis holds %q, %v; want %q", got, err, want)
		}
	}
	id, large := random(), newAnswer(1<<20)
	expectWrite(t, s, id, none, large)
	if got, err := r.Do("HGET", redisKey(id), "v").Text(); got != "D"+string(large.Data) {
		t.Errorf("the hash of a large answer holds %d bytes, %v", len(got), err)
	}
}

func TestDamageNeverMakesAKeyLookNew(t *testing.T) {
	r := servertest.Redis(t)
	s := open(t, connect(t, r.Addr))
	for name, command := range map[string][]any{
		"empty":              {"SET", "", "EX", 3600},
		"one byte":           {"SET", "-", "EX", 3600},
		"unknown tag":        {"SET", strings.Repeat("?", 100), "EX", 3600},
		"zeroed":             {"SET", strings.Repeat("\x00", 100), "EX", 3600},
		"cut short":          {"SET", goldenHead + "H", "EX", 3600},
		"unknown state":      {"SET", goldenHead + "?" + goldenMargin, "EX", 3600},
		"claim with no TTL":  {"SET", goldenHead + "H" + goldenMargin},
		"list":               {"RPUSH", "item"},
		"hash without value": {"HSET", "other", "field"},
		"hash of nonsense":   {"HSET", "v", "nonsense"},
	} {
		t.Run(name, func(t *testing.T) {
			id, damaged := random(), store.Record{State: store.Done}
			must(t, r.Do(append([]any{command[0], redisKey(id)}, command[1:]...)...).Err())
			expectGet(t, s, id, damaged)
			expectPut(t, s, id, none, newClaim(), damaged)
			expectPut(t, s, id, none, newAnswer(10), damaged)
			expectPut(t, s, id, newClaim().Version, newRelease(), damaged)
			if e := scanAll(t, s)[id]; e.State != store.Done || e.Size < 0 || e.TTL < 0 {
				t.Errorf("a scan found %+v", e)
			}
		})
	}
}
