package redisstore

import (
	"bytes"
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

const (
	// stint is how long a put-back goes on between two heartbeats.
	stint = beatInterval / 2
	// pageTimeout leaves time for the largest answer.
	pageTimeout = 5 * time.Second
	// maxFailures is how often a page may fail before new keys stop waiting for it.
	maxFailures = 8
)

// repair is one store's put-back, to one master, in one epoch.
type repair struct {
	records  *records
	writeLog *writeLog
	marker   string

	// seen and seenWell are the watch's, from before the epoch.
	seen, seenWell time.Time

	todo     []page
	failures int  // in a row
	needed   bool // new keys must wait: records were missing at the last look, or may be
	done     bool // the whole write log has been written
	restored tally
}

type tally struct{ answers, identities, claims int }

func (r *repair) start() { r.todo, r.needed, r.done = r.writeLog.all(), true, false }

// work puts records back for one stint. It reports false if Redis failed.
func (r *repair) work() bool {
	before := r.restored
	for start := time.Now(); len(r.todo) > 0 && time.Since(start) < stint; r.todo = r.todo[1:] {
		if err := r.putBack(r.todo[0]); err != nil {
			r.failures++
			r.needed = r.failures <= maxFailures
			return false
		}
		r.todo[0], r.failures = page{}, 0
	}
	// A failover loses only the newest records, and a false alarm none. New keys do
	// not wait while the rest is merely checked.
	r.needed, r.done = r.restored != before, len(r.todo) == 0
	return true
}

// refresh is for each heartbeat until the epoch is ready. It puts back running
// claims, which another store may have replaced with an older claim, and the
// newest answers, whose acknowledgement may have come after the start.
func (r *repair) refresh() {
	for _, p := range r.writeLog.latest() {
		if r.putBack(p) != nil {
			return // The next heartbeat tries again.
		}
	}
}

// attempt is an entry, and the start of the value that it is to replace.
type attempt struct {
	entry
	key  string
	head []byte // nil at first, when the key is expected to be absent
}

func (a attempt) op(ctx context.Context, ttl time.Duration) *op {
	switch {
	case a.head != nil:
		return new(swapOp(a.key, a.head, a.value, ttl))
	case len(a.value) > batch.Large:
		return new(swapOp(a.key, appendHead(nil, store.Version{}), a.value, ttl))
	}
	// The usual case needs no script, which would take Redis three times as long.
	o := &op{key: a.key, value: payload{bytes: a.value}}
	o.cmd = redis.NewStatusCmd(ctx, "set", a.key, &o.value, "nx", "px", ttl.Milliseconds())
	return o
}

func (r *repair) putBack(p page) error {
	ctx, cancel := context.WithTimeout(context.Background(), pageTimeout)
	defer cancel()
	var attempts []attempt
	for e := range p.entries() {
		if key := r.records.key(e.id); r.records.pipeliner.sameMaster(ctx, key, r.marker) {
			attempts = append(attempts, attempt{entry: e, key: key})
		}
	}
	// A record can change between the look and the write, but not for ever.
	for round := 0; len(attempts) > 0 && round < 5; round++ {
		refused, err := r.write(ctx, attempts)
		if err != nil {
			return err
		}
		if attempts, err = r.contest(ctx, refused); err != nil {
			return err
		}
	}
	return nil
}

// write returns the attempts that met another record.
func (r *repair) write(ctx context.Context, attempts []attempt) (refused []attempt, err error) {
	ops, sent := make([]*op, 0, len(attempts)), attempts[:0]
	for _, a := range attempts {
		// A claim may have ended since the write log was read.
		if ttl := a.ttl(); ttl >= time.Millisecond && (!a.isClaim() || r.writeLog.holds(a.id, a.owner())) {
			ops, sent = append(ops, a.op(ctx, ttl)), append(sent, a)
		}
	}
	if err := r.records.pipeliner.together(ctx, ops); err != nil {
		return nil, err
	}
	for i, o := range ops {
		if o.cmd != nil {
			// A full server refuses the plain command, but not the script.
			if o.err = o.cmd.Err(); isNil(o.err) || hasPrefix(o.err, "OOM") {
				o.refused, o.err = true, nil
			}
		}
		switch a := sent[i]; {
		case o.asHash && hasPrefix(o.err, "OOM"):
			a.value, a.created = identity, false // There is no room for a large answer.
			refused = append(refused, a)
		case o.err != nil:
			return nil, o.err
		case o.refused:
			refused = append(refused, a)
		case a.isClaim():
			r.restored.claims++
		case bytes.Equal(a.value, identity):
			r.restored.identities++
		default:
			r.restored.answers++
		}
	}
	return refused, nil
}

// contest looks at the records in the way, and returns the attempts that beat them.
func (r *repair) contest(ctx context.Context, refused []attempt) (winners []attempt, err error) {
	ops := make([]*op, len(refused))
	for i, a := range refused {
		want := "none"
		if a.created {
			want = "small"
		}
		ops[i] = &op{cmd: readCommand(ctx, a.key, want)}
	}
	if err := r.records.pipeliner.together(ctx, ops); err != nil {
		return nil, err
	}
	for i, a := range refused {
		value, _, ttl, err := rawRead(ops[i].cmd.(*redis.SliceCmd))
		if err != nil {
			return nil, err
		}
		var found store.Record
		if value != nil {
			found = decode(value, ttl)
		}
		if found.State == store.Released {
			found.Lease = leaseOf(value, ttl)
		}
		if shouldOverwrite(a.record(), found, a.created, time.Since(r.seenWell)) {
			a.head = append([]byte{}, value[:min(len(value), headLen)]...)
			winners = append(winners, a)
		}
	}
	return winners, nil
}

// shouldOverwrite reports whether a record from the write log replaces the one that Redis
// has. That one may come from an old snapshot, from a write made too early after
// the loss, or from somebody who took the key over fairly before it. Redis was
// last known to be whole wellAgo. A release has a Lease here, which ended when it
// was written.
func shouldOverwrite(mine, found store.Record, created bool, wellAgo time.Duration) bool {
	switch {
	case found.State == store.Done:
		// Only an answer that needs no claim can have been written too early.
		return created && len(found.Data) > 0 && !found.Is(mine)
	case found.State == store.Absent || mine.State == store.Done:
		return true
	case found.Version.Owner == mine.Version.Owner:
		return found.State == store.Held && found.Version != mine.Version && found.Lease < mine.Lease
	default:
		// Another's claim or release counts if it ended between the end of this claim's
		// lease and the loss. A later one may have been made too early; if it is
		// running, its own store puts it back again.
		return found.Lease < mine.Lease || -found.Lease < wellAgo
	}
}
