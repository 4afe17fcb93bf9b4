// Package relay stands between a handler that sends messages and a caller that
// may be slow or gone. It keeps the messages for a replay, and passes them on from
// a goroutine of its own, so that the handler does not depend on the caller.
package relay

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/envelope"
)

var (
	// ErrStalled means that the caller stopped reading a stream that was too large
	// to keep, and has missed its end.
	ErrStalled = errors.New("the caller stopped reading a stream that is over the size limit")
	// ErrSealed is for a message that comes after the last.
	ErrSealed = errors.New("the handler has returned")
)

// Relay is one stream of messages. It is safe for concurrent use once its fields
// are filled in. It holds at most Limit bytes and one message, and as much again
// in spare capacity.
type Relay struct {
	// Deliver gives the caller one message, and may block. After an error, the caller
	// gets no more.
	Deliver func(message []byte) error
	// Limit is how many bytes are kept. A longer stream is only passed on.
	Limit int
	// Patience is how long such a stream waits for its caller to take a message.
	Patience time.Duration

	mu sync.Mutex
	// log has each message as text. Bytes in it never change, so the pump reads them
	// without the lock. Once size is over the limit, it has only the backlog.
	log       []byte
	size      int
	delivered int   // the offset of the backlog in log
	lost      error // why the caller gets no more
	sealed    bool
	pumping   bool
	pumps     sync.WaitGroup
	progress  chan struct{} // not nil while Add waits; closed when the backlog shrinks
}

// Add takes a copy of m. It waits only if the backlog is over the limit, and
// then gives the caller up if ctx or its patience ends.
func (r *Relay) Add(ctx context.Context, m proto.Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.lost == nil && len(r.log)-r.delivered > r.Limit {
		if !r.awaitProgress(ctx) && r.lost == nil {
			r.lost = ErrStalled
		}
	}
	if r.sealed {
		return ErrSealed
	}
	size := proto.Size(m)
	log := binary.AppendUvarint(r.withRoom(binary.MaxVarintLen64+size), uint64(size))
	log, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(log, m)
	if err != nil {
		return err
	}
	r.log, r.size = log, r.size+len(log)-len(r.log)
	r.trim()
	if !r.pumping && r.lost == nil {
		r.pumping = true
		r.pumps.Go(r.pump)
	}
	return nil
}

// withRoom returns the log with room for n more bytes. It doubles, since append's
// slower growth would copy a long stream many times.
func (r *Relay) withRoom(n int) []byte {
	if cap(r.log)-len(r.log) >= n {
		return r.log
	}
	return append(make([]byte, 0, 2*len(r.log)+n), r.log...)
}

// awaitProgress gives up the lock while it waits.
func (r *Relay) awaitProgress(ctx context.Context) bool {
	if r.progress == nil {
		r.progress = make(chan struct{})
	}
	progress, timer := r.progress, time.NewTimer(r.Patience)
	defer timer.Stop()
	r.mu.Unlock()
	defer r.mu.Lock()
	select {
	case <-progress:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}

// trim drops what neither the caller nor a replay will get.
func (r *Relay) trim() {
	switch {
	case r.size <= r.Limit:
	case r.lost != nil:
		r.log, r.delivered = nil, 0
	default:
		r.log, r.delivered = r.log[r.delivered:], 0
	}
}

func (r *Relay) pump() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.lost == nil && r.delivered < len(r.log) {
		backlog := envelope.NewReader(r.log[r.delivered:])
		length := len(r.log) - r.delivered
		r.mu.Unlock()
		err := r.Deliver(backlog.Text())
		r.mu.Lock()
		if r.lost == nil {
			r.lost, r.delivered = err, r.delivered+length-len(backlog.Rest())
		}
		r.trim()
		if r.progress != nil {
			close(r.progress)
			r.progress = nil
		}
	}
	r.pumping = false
}

// Seal ends the stream, and returns its size and, if that is within the limit, its
// messages in the form that [Split] reads.
func (r *Relay) Seal() (log []byte, size int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sealed = true
	if r.size > r.Limit {
		return nil, r.size
	}
	return r.log, r.size
}

// Drain seals the stream and waits until the caller has every message, or else
// returns why it has not.
func (r *Relay) Drain() error {
	r.Seal()
	r.pumps.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.lost
}

// Split returns the messages in a log. They share its memory.
func Split(log []byte) (messages [][]byte, _ error) {
	r := envelope.NewReader(log)
	for r.More() {
		messages = append(messages, r.Text())
	}
	return messages, r.End()
}
