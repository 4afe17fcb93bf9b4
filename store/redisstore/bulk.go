package redisstore

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/bulk"
)

// offer is embedded under this name, which is not exported.
type offer = bulk.Offer

// saveAll is a [bulk.Func]. Saves go in bundles, each of which takes one place in
// the batches of its master.
func (s *Store) saveAll(ctx context.Context, saves []bulk.Save) {
	ctx = batch.ForPut(ctx, saves[0].Old, saves[0].Next)
	byMaster := map[*batch.Batcher[op]][]keyedSave{}
	for i := range saves {
		key := s.records.key(saves[i].ID)
		to := s.records.line.shards.of(ctx, key)
		if byMaster[to] == nil {
			byMaster[to] = make([]keyedSave, 0, len(saves)-i)
		}
		byMaster[to] = append(byMaster[to], keyedSave{key, &saves[i]})
	}
	var sent sync.WaitGroup
	for to, left := range byMaster {
		for len(left) > 0 {
			n, size := fitting(left)
			bundle := left[:n]
			sent.Go(func() { s.saveBundle(ctx, to, bundle, size) })
			left = left[n:]
		}
	}
	sent.Wait()
}

type keyedSave struct {
	key string
	*bulk.Save
}

// fitting returns how many of the first saves make a bundle, and the size of their values.
func fitting(saves []keyedSave) (n, size int) {
	for ; n < len(saves); n++ {
		more := 1 + len(saves[n].Next.Data)
		if n > 0 && size+more > batch.Large {
			break
		}
		size += more
	}
	return n, size
}

// bundle is the memory for one. The journal keeps only copies of answers.
type bundle struct {
	swaps  []op
	values []byte
}

var spareBundles = sync.Pool{New: func() any { return new(bundle) }}

func (s *Store) saveBundle(ctx context.Context, to *batch.Batcher[op], saves []keyedSave, size int) {
	b := spareBundles.Get().(*bundle)
	b.swaps, b.values = slices.Grow(b.swaps, len(saves)), slices.Grow(b.values, size+len(saves)*headLen)
	swaps, buf := b.swaps[:len(saves)], b.values
	for i, save := range saves {
		head := appendHead(buf, save.Old)
		value := appendValue(head[len(head):], save.Next)
		swaps[i], buf = swapOp(save.key, head, value, save.Next.TTL), value[len(value):]
	}
	sent := time.Since(origin)
	unanswered := to.Do(ctx, &op{swaps: swaps}, size) // If so, the bundle may still be in use.
	for i, save := range saves {
		err := unanswered
		if err == nil {
			err = swaps[i].err
		}
		if err != nil {
			save.Err = fmt.Errorf("redisstore: put: %w", err)
		} else if save.Written = !swaps[i].refused; save.Written {
			s.watcher.journal.add(save.ID, &write{old: save.Old, next: save.Next, value: swaps[i].value.bytes}, sent)
		}
	}
	if unanswered == nil {
		clear(swaps)
		spareBundles.Put(b)
	}
}
