package redisstore

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/store"
)

func (s *Store) read(ctx context.Context, key string) (store.Record, error) {
	cmd := readCommand(ctx, key, "small")
	if err := s.line.run(ctx, key, cmd, 0); err != nil && !isNil(err) {
		return store.Record{}, afterWrite(err)
	}
	r, size, err := parseRead(cmd)
	if err != nil || r.State != store.Done || size <= len(r.Data) {
		return r, err
	}
	return s.readLarge(ctx, key, r.TTL)
}

// readLarge reads an answer that is kept in a hash, and gives it ttl.
func (s *Store) readLarge(ctx context.Context, key string, ttl time.Duration) (store.Record, error) {
	// HGET spares Lua the copy, but a Cluster client may send it to a replica
	// that lags. The script always goes to the master.
	large := redis.NewStringCmd(ctx, "hget", key, hashField)
	if err := s.line.alone(ctx, large); err != nil {
		return store.Record{}, afterWrite(err)
	}
	if value, err := large.Bytes(); err == nil && len(value) > 0 && value[0] == tagDone {
		return decode(value, ttl), nil
	}
	cmd := readCommand(ctx, key, "all")
	if err := s.line.alone(ctx, cmd); err != nil {
		return store.Record{}, afterWrite(err)
	}
	r, _, err := parseRead(cmd)
	return r, err
}

// afterWrite hides [store.ErrNotWritten] in the error of a later step, where
// it would be taken to speak of the write before it.
func afterWrite(err error) error {
	if errors.Is(err, store.ErrNotWritten) {
		return errors.New(err.Error())
	}
	return err
}

func readCommand(ctx context.Context, key, want string) *redis.SliceCmd {
	cmd := redis.NewSliceCmd(ctx, "evalsha", readHash, 1, key, want)
	cmd.SetFirstKeyPos(3)
	return cmd
}

// parseRead returns the record in a reply of read.lua, and its data's length.
func parseRead(cmd *redis.SliceCmd) (store.Record, int, error) {
	reply, err := cmd.Result()
	if isNil(err) {
		return store.Record{}, 0, nil
	}
	if err != nil {
		return store.Record{}, 0, err
	}
	if len(reply) == 3 {
		ttl, ok1 := reply[0].(int64)
		length, ok2 := reply[1].(int64)
		value, ok3 := reply[2].(string)
		if ok1 && ok2 && ok3 {
			r := decode([]byte(value), time.Duration(ttl)*time.Millisecond)
			return r, max(len(r.Data)+int(length)-len(value), 0), nil
		}
	}
	return store.Record{}, 0, errors.New("the read script's reply is malformed")
}
