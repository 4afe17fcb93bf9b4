package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// textbook is the design that the library is measured against: hash the
// request, claim the key, run the handler, save the response. It has no scope,
// lease, wait, timeout or stored errors.
//
// A value is the request's hash, then 'P' and a token or 'D' and the response.
type textbook struct {
	// claim returns the value that was there, or nil if it wrote its own.
	claim    func(ctx context.Context, key string, pending []byte) ([]byte, error)
	complete func(ctx context.Context, key string, pending, done []byte) error
}

const textbookTTL = 24 * time.Hour

func hashRequest(req proto.Message) ([sha256.Size]byte, error) {
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	return sha256.Sum256(wire), err
}

// once returns the key's answer, and whether it was stored already. If the key is
// free, run appends the answer to the slice that it is given.
func (t textbook) once(ctx context.Context, key string, hash [sha256.Size]byte, run func([]byte) ([]byte, error)) (answer []byte, replay bool, _ error) {
	var token [16]byte
	_, _ = rand.Read(token[:])
	pending := append(append(hash[:], 'P'), token[:]...)
	found, err := t.claim(ctx, key, pending)
	switch {
	case err != nil:
		return nil, false, err
	case found == nil:
	case !bytes.HasPrefix(found, hash[:]) || found[len(hash)] != 'D':
		return nil, false, errors.New("the key is reused, cancelled or in progress")
	default:
		return found[len(hash)+1:], true, nil
	}
	done, err := run(append(hash[:], 'D'))
	if err != nil {
		return nil, false, err
	}
	return done[len(hash)+1:], false, t.complete(ctx, key, pending, done)
}

// unary is once for messages. A step has no request.
func (t textbook) unary(ctx context.Context, key string, req proto.Message, handler func() (*testpb.Response, error)) (*testpb.Response, error) {
	hash, err := hashRequest(req)
	if err != nil {
		return nil, err
	}
	var resp *testpb.Response
	answer, replay, err := t.once(ctx, key, hash, func(value []byte) (_ []byte, err error) {
		if resp, err = handler(); err != nil {
			return nil, err
		}
		return proto.MarshalOptions{}.MarshalAppend(value, resp)
	})
	if replay {
		resp = new(testpb.Response)
		err = proto.Unmarshal(answer, resp)
	}
	return resp, err
}

func sentKey(ctx context.Context) string {
	return metadata.ValueFromIncomingContext(ctx, idempotency.KeyHeader)[0]
}

func (t textbook) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	return t.unary(ctx, info.FullMethod+":"+sentKey(ctx), req.(proto.Message), func() (*testpb.Response, error) {
		resp, err := handler(ctx, req)
		if err != nil {
			return nil, err
		}
		return resp.(*testpb.Response), nil
	})
}

var compareAndSet = redis.NewScript(`
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1`)

func redisTextbook(rdb redis.UniversalClient) textbook {
	return textbook{
		claim: func(ctx context.Context, key string, pending []byte) ([]byte, error) {
			found, err := rdb.SetArgs(ctx, key, pending, redis.SetArgs{Mode: "NX", Get: true, TTL: textbookTTL}).Bytes()
			if errors.Is(err, redis.Nil) {
				return nil, nil
			}
			return found, err
		},
		complete: func(ctx context.Context, key string, pending, done []byte) error {
			return compareAndSet.Run(ctx, rdb, []string{key}, pending, done, textbookTTL.Milliseconds()).Err()
		},
	}
}

const textbookTable = `CREATE TABLE textbook (key text PRIMARY KEY, value bytea NOT NULL, expires_at timestamptz NOT NULL);
CREATE INDEX ON textbook (expires_at)`

func postgresTextbook(pool *pgxpool.Pool) textbook {
	return textbook{
		claim: func(ctx context.Context, key string, pending []byte) (found []byte, err error) {
			err = pool.QueryRow(ctx, `
				WITH claimed AS (INSERT INTO textbook VALUES ($1, $2, now() + interval '1 day') ON CONFLICT DO NOTHING RETURNING 1)
				SELECT NULL FROM claimed UNION ALL SELECT value FROM textbook WHERE key = $1 LIMIT 1`, key, pending).Scan(&found)
			return found, err
		},
		complete: func(ctx context.Context, key string, pending, done []byte) error {
			_, err := pool.Exec(ctx, `UPDATE textbook SET value = $3, expires_at = now() + interval '1 day'
				WHERE key = $1 AND value = $2`, key, pending, done)
			return err
		},
	}
}

// addUUID is the least that a client's interceptor can do.
func addUUID(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, _ ...grpc.CallOption) error {
	return invoker(metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, uuid.NewString()), method, req, reply, cc)
}

// insertByHand leaves it to the unique index to fail a duplicate's transaction.
func insertByHand(ctx context.Context, tx pgx.Tx, req, resp proto.Message) error {
	hash, err := hashRequest(req)
	if err != nil {
		return err
	}
	value, err := proto.MarshalOptions{}.MarshalAppend(hash[:], resp)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, "INSERT INTO textbook VALUES ($1, $2, now() + interval '1 day')", sentKey(ctx), value)
	return err
}
