package redisstore

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// records reads and writes records as Redis has them. It knows nothing of loss.
type records struct {
	pipeliner *pipeliner
	prefix    string
}

// write is the arguments of a Put, and its result.
type write struct {
	key   string
	old   store.Version
	next  store.Record
	value []byte // next, encoded
	// check, if set, is made in the same round trip.
	check *epochCheck

	found   store.Record // what is there afterwards
	written bool         // that is next
	checked bool         // the check passed
	resent  bool         // the write was sent more than once, so perhaps not with the check
}

func (w *write) purpose() purpose.Purpose { return purpose.Of(w.old, w.next) }

func (rs *records) key(id store.ID) string { return keyOf(rs.prefix, id) }

func (rs *records) put(ctx context.Context, w *write) error {
	// A write that is refused looks at what refused it, which can have expired
	// in between.
	for {
		o := w.op(ctx)
		if rs.pipeliner.cluster == nil {
			o.before = rs.addition(ctx, w)
		}
		if err := rs.pipeliner.do(ctx, o, len(w.value)); err != nil {
			return err
		}
		switch err := rs.settle(ctx, w, o); {
		case err == nil && o.before != nil && w.written && w.purpose().Acquires():
			return o.before.Err() // A claim that is not in the index must be given back.
		case err != nil || w.found.State != store.Absent:
			return err
		}
	}
}

func (w *write) op(ctx context.Context) *op {
	o := &op{key: w.key, value: payload{bytes: w.value}}
	if w.purpose() == purpose.Claim {
		o.cmd = redis.NewStringCmd(ctx, "set", w.key, &o.value, "nx", "get", "px", w.next.TTL.Milliseconds())
	} else {
		*o = swapOp(w.key, appendHead(make([]byte, 0, headLen), w.old), w.value, w.next.TTL)
	}
	o.check, o.hold = w.check, w.next.Hold
	return o
}

// swapOp writes value if the key is absent or its value starts with head.
func swapOp(key string, head, value []byte, ttl time.Duration) op {
	return op{
		key: key, head: head, value: payload{bytes: value}, ttl: ttl.Milliseconds(),
		asHash: value[0] == tagDone && len(value) > batch.Large,
	}
}

// settle finds the record that o, which has been answered, left or met.
func (rs *records) settle(ctx context.Context, w *write, o *op) (err error) {
	defer func() { w.written = w.found.Is(w.next) }()
	refused, failure := o.refused, o.err
	w.checked, w.resent = o.checked, o.value.sends > 1
	if claim, ok := o.cmd.(*redis.StringCmd); ok {
		// The plain command that decides a first call also finds its answer.
		var value []byte
		value, failure = claim.Bytes()
		switch {
		case failure == nil:
			w.found = decode(value, 0)
			if w.found.State == store.Done {
				return nil
			}
			refused = true // Only a read tells the lease.
		case isNil(failure):
			failure = nil
		case redis.HasErrorPrefix(failure, "WRONGTYPE"):
			w.found, err = rs.readLarge(ctx, w.key, 0)
			return err
		}
	}
	switch {
	case refused:
		w.found, err = rs.read(ctx, w.key)
		return err
	case failure == nil:
		w.found = w.next
		return nil
	case refusesWrites(failure):
		// The server rejects even a write that would have changed nothing.
		w.found, _ = rs.read(ctx, w.key)
		if w.found.State == store.Done || w.found.State != store.Absent && w.found.Version != w.old {
			return nil
		}
	}
	// A refusal speaks only for the last copy of a command that was sent twice.
	return unwrittenIf(o.value.sends == 0 || o.value.sends == 1 && didNothing(failure), failure)
}

func (rs *records) read(ctx context.Context, key string) (store.Record, error) {
	cmd := readCommand(ctx, key, "small")
	if err := rs.pipeliner.run(ctx, key, cmd, 0); err != nil && !isNil(err) {
		return store.Record{}, afterWrite(err)
	}
	r, size, err := parseRead(cmd)
	if err != nil || r.State != store.Done || size <= len(r.Data) {
		return r, err
	}
	return rs.readLarge(ctx, key, r.TTL)
}

// readLarge reads an answer that is kept in a hash, and gives it ttl.
func (rs *records) readLarge(ctx context.Context, key string, ttl time.Duration) (store.Record, error) {
	// HGET spares Lua the copy, but a Cluster client may send it to a replica
	// that lags. The script always goes to the master.
	large := redis.NewStringCmd(ctx, "hget", key, hashField)
	if err := rs.pipeliner.alone(ctx, large); err != nil {
		return store.Record{}, afterWrite(err)
	}
	if value, err := large.Bytes(); err == nil && len(value) > 0 && value[0] == tagDone {
		return decode(value, ttl), nil
	}
	cmd := readCommand(ctx, key, "all")
	if err := rs.pipeliner.alone(ctx, cmd); err != nil {
		return store.Record{}, afterWrite(err)
	}
	r, _, err := parseRead(cmd)
	return r, err
}

func readCommand(ctx context.Context, key, want string) *redis.SliceCmd {
	cmd := redis.NewSliceCmd(ctx, "evalsha", readHash, 1, key, want)
	cmd.SetFirstKeyPos(3)
	return cmd
}

// parseRead returns the record in a reply of read.lua, and its data's length.
func parseRead(cmd *redis.SliceCmd) (store.Record, int, error) {
	value, length, ttl, err := rawRead(cmd)
	if value == nil {
		return store.Record{}, 0, err
	}
	r := decode(value, ttl)
	return r, max(len(r.Data)+length-len(value), 0), nil
}

// rawRead returns the parts of a reply of read.lua. The value of an absent key is nil.
func rawRead(cmd *redis.SliceCmd) (value []byte, length int, ttl time.Duration, err error) {
	reply, err := cmd.Result()
	if isNil(err) {
		return nil, 0, 0, nil
	}
	if err != nil {
		return nil, 0, 0, err
	}
	if len(reply) == 3 {
		ttl, ok1 := reply[0].(int64)
		length, ok2 := reply[1].(int64)
		value, ok3 := reply[2].(string)
		if ok1 && ok2 && ok3 {
			return append([]byte{}, value...), int(length), time.Duration(ttl) * time.Millisecond, nil
		}
	}
	return nil, 0, 0, errors.New("the read script's reply is malformed")
}
