package redisstore

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cenkalti/backoff/v5"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

const (
	// pageTimeout leaves time for the largest answer.
	pageTimeout = 5 * time.Second
	// maxRounds bounds the writes to one key, should it keep changing.
	maxRounds = 8
)

var errUnconfirmed = errors.New("the epoch check did not pass")

// putBack is one store's put-back, to one master, in one epoch. It never gives up:
// it ends when everything is back, or when the epoch or the watch does.
type putBack struct {
	cancel context.CancelFunc
	// intact is a time on the write log's clock before which Redis has lost no write.
	intact time.Duration
	// restored is set once all later writes are back. The earlier ones are then only checked.
	restored atomic.Bool
	ended    atomic.Int64
}

func (pb *putBack) endedAt() time.Duration { return time.Duration(pb.ended.Load()) }

// noPutBack returns one that has ended.
func noPutBack(at time.Duration) *putBack {
	pb := &putBack{cancel: func() {}}
	pb.restored.Store(true)
	pb.ended.Store(int64(at))
	return pb
}

// newPutBack returns a put-back, and the function that runs it.
func newPutBack(w *watch, check *epochCheck, intact time.Duration, isLoss bool, cause string) (*putBack, func()) {
	ctx, cancel := context.WithCancel(context.Background())
	pb, ws := &putBack{cancel: cancel, intact: intact}, w.parent
	r := &restorer{records: ws.records, log: ws.log, check: check, intact: intact}
	return pb, func() {
		defer cancel()
		if _, err := w.await(ctx, func(v *view) bool { return v.marked }); err != nil {
			return
		}
		r.restoreAll(ctx, ws.log.claims())
		// The answers are listed only now, so they include every claim that was answered meanwhile.
		missing, kept := ws.log.answersAround(intact)
		r.restoreAll(ctx, missing)
		if ctx.Err() != nil {
			return
		}
		if isLoss {
			ws.reportLoss(w.marker, causes[cause], r.restored)
		}
		pb.restored.Store(true)
		w.hurry()
		r.restoreAll(ctx, kept)
		pb.ended.Store(int64(ws.log.now()))
		ws.records.reindex(ctx, ws.log)
	}
}

// restorer writes entries of the write log to Redis.
type restorer struct {
	records *records
	log     *writeLog
	// check, if set, goes with each round trip, and limits the entries to its master's.
	check    *epochCheck
	intact   time.Duration
	restored tally
}

type tally struct{ answers, identities, claims int }

// persist repeats try until it succeeds, or ctx ends.
func persist(ctx context.Context, try func(context.Context) error) {
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		// wait.For turns a hook's panic into an error.
		return wait.For(context.Background(), func() (struct{}, error) {
			ctx, cancel := context.WithTimeout(ctx, pageTimeout)
			defer cancel()
			return struct{}{}, try(ctx)
		})
	}, backoff.WithBackOff(backoff.NewConstantBackOff(heartbeatInterval/2)), backoff.WithMaxElapsedTime(0))
}

// restoreAll tries each page until it is back, or ctx ends.
func (r *restorer) restoreAll(ctx context.Context, pages []page) {
	for i := 0; i < len(pages) && ctx.Err() == nil; i++ {
		persist(ctx, func(ctx context.Context) error {
			var entries []entry
			for e := range pages[i].entries() {
				if r.records.pipeliner.sameMaster(ctx, r.records.key(e.id), r.check.marker) {
					entries = append(entries, e)
				}
			}
			return r.restore(ctx, entries...)
		})
		pages[i] = page{}
	}
}

// attempt is an entry, and the command that is to put it back.
type attempt struct {
	entry
	key string
	// head is the start of the value to replace. It is nil at first, when the key is expected to be absent.
	head []byte
}

func (r *restorer) restore(ctx context.Context, entries ...entry) error {
	attempts := make([]attempt, len(entries))
	for i, e := range entries {
		attempts[i] = attempt{entry: e, key: r.records.key(e.id)}
	}
	for range maxRounds {
		unsure, err := r.write(ctx, r.current(attempts))
		if err != nil {
			return err
		}
		attempts, err = r.contest(ctx, r.current(unsure))
		if err != nil || len(attempts) == 0 {
			return err
		}
	}
	return errors.New("a record keeps changing")
}

// current brings claims up to date with the log, and drops what has ended or expired.
func (r *restorer) current(attempts []attempt) (live []attempt) {
	for _, a := range attempts {
		if a.isClaim() {
			a.entry = r.log.claim(a.id)
		}
		if a.value != nil && r.log.ttl(a.entry) >= time.Millisecond {
			live = append(live, a)
		}
	}
	return live
}

func (r *restorer) send(ctx context.Context, ops []*op) error {
	if len(ops) == 0 {
		return nil
	}
	ops[0].check = r.check
	if err := r.records.pipeliner.together(ctx, ops); err != nil {
		return err
	}
	if r.check != nil && !ops[0].checked {
		return errUnconfirmed
	}
	return nil
}

func (a attempt) op(ctx context.Context, ttl time.Duration) *op {
	ttl, value := max(ttl, time.Millisecond), a.value
	if a.isClaim() {
		value = markGranted(bytes.Clone(value))
	}
	switch {
	case a.head != nil:
		return new(swapOp(a.key, a.head, value, ttl))
	case len(value) > batch.Large:
		return new(swapOp(a.key, appendHead(nil, store.Version{}), value, ttl))
	}
	// The usual case needs no script, which would take Redis three times as long.
	o := &op{key: a.key, value: payload{bytes: value}}
	o.cmd = redis.NewStatusCmd(ctx, "set", a.key, &o.value, "nx", "px", ttl.Milliseconds())
	return o
}

// write returns the attempts that met another record, and the claims that their
// owners have written again meanwhile.
func (r *restorer) write(ctx context.Context, attempts []attempt) (unsure []attempt, err error) {
	ops := make([]*op, len(attempts))
	for i, a := range attempts {
		ops[i] = a.op(ctx, r.log.ttl(a.entry))
	}
	if err := r.send(ctx, ops); err != nil {
		return nil, err
	}
	for i, a := range attempts {
		o := ops[i]
		if o.cmd != nil {
			o.err = o.cmd.Err()
		}
		switch {
		case o.asHash && hasPrefix(o.err, "OOM"):
			a.value, a.standalone = identity, false // There is no room for a large answer.
			unsure = append(unsure, a)
		case o.refused, isNil(o.err), o.cmd != nil && hasPrefix(o.err, "OOM"): // A full server refuses SET, but not the script.
			unsure = append(unsure, a)
		case o.err != nil:
			return nil, o.err
		case a.isClaim() && !bytes.Equal(r.log.claim(a.id).value, a.value):
			unsure = append(unsure, a)
		case a.isClaim():
			r.restored.claims++
		case bytes.Equal(a.value, identity):
			r.restored.identities++
		default:
			r.restored.answers++
		}
	}
	return unsure, nil
}

// read returns the values that Redis has for the attempts' keys, and their lifetimes.
func (r *restorer) read(ctx context.Context, attempts []attempt) (values [][]byte, ttls []time.Duration, err error) {
	ops := make([]*op, len(attempts))
	for i, a := range attempts {
		want := "none"
		if a.standalone {
			want = "small"
		}
		ops[i] = &op{cmd: readCommand(ctx, a.key, want)}
	}
	if err := r.send(ctx, ops); err != nil {
		return nil, nil, err
	}
	for _, o := range ops {
		value, _, ttl, err := rawRead(o.cmd.(*redis.SliceCmd))
		if err != nil {
			return nil, nil, err
		}
		values, ttls = append(values, value), append(ttls, ttl)
	}
	return values, ttls, nil
}

// contest looks at the records in the way, and returns the attempts that are to replace them.
func (r *restorer) contest(ctx context.Context, attempts []attempt) (winners []attempt, err error) {
	values, ttls, err := r.read(ctx, attempts)
	if err != nil {
		return nil, err
	}
	var extensions []*op
	for i, a := range attempts {
		c := contest{mine: decode(a.value, r.log.ttl(a.entry)), standalone: a.standalone, intact: a.logged < r.intact}
		if values[i] != nil {
			c.found, c.granted = decode(values[i], ttls[i]), isGranted(values[i])
		}
		switch {
		case c.shouldOverwrite():
			a.head = longHead(values[i])
			winners = append(winners, a)
		case c.shouldExtend():
			extensions = append(extensions, &op{cmd: redis.NewBoolCmd(ctx, "pexpire", a.key, c.mine.TTL.Milliseconds())})
		}
	}
	return winners, r.send(ctx, extensions)
}

// forgetSettled looks up some of the log's unknown claims. Another server may have
// settled one, and it must not come back once that record has expired.
func (r *restorer) forgetSettled(ctx context.Context) {
	var attempts []attempt
	for _, e := range r.log.someLapsed() {
		if key := r.records.key(e.id); r.records.pipeliner.sameMaster(ctx, key, r.check.marker) {
			attempts = append(attempts, attempt{entry: e, key: key})
		}
	}
	values, ttls, _ := r.read(ctx, attempts) // After a failure, there is a next time.
	for i, value := range values {
		switch state := decode(value, ttls[i]).State; {
		case value == nil, state == store.Released:
			r.log.shorten(attempts[i].entry, 0)
		case state == store.Done:
			r.log.shorten(attempts[i].entry, ttls[i])
		}
	}
}
