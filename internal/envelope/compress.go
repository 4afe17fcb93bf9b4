package envelope

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"runtime"

	"github.com/klauspost/compress"
	"github.com/klauspost/compress/zstd"
)

const (
	// compressFrom is the size below which the saving is not worth the time.
	compressFrom = 4 << 10

	window = 256 << 10

	// A body's stated size is allocated unchecked if it is at most trustedSize, or
	// trustedRatio times the compressed length.
	trustedSize  = 1 << 20
	trustedRatio = 16
)

// A channel that is made inside a user's synctest bubble cannot be used outside
// it. So every channel that outlives a call is made here, at start-up, and what
// is large is made on first use and holds none.
var (
	// encoders limits how many compressions run at once. Each entry is nil until
	// it is first used.
	encoders = func() chan *zstd.Encoder {
		pool := make(chan *zstd.Encoder, min(runtime.GOMAXPROCS(0), 8))
		for range cap(pool) {
			pool <- nil
		}
		return pool
	}()

	// decoder makes its buffers on first use. Its options are valid.
	decoder, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(min(runtime.GOMAXPROCS(0), 32)), zstd.WithDecodeAllCapLimit(true))
)

// worthCompressing is false for a small body, and for one that looks random, such as an image.
func worthCompressing(body []byte) bool {
	if len(body) < compressFrom {
		return false
	}
	const sample = 1 << 10
	middle := body[(len(body)-sample)/2:][:sample]
	return compress.ShannonEntropyBits(middle) < sample*7
}

// appendCompressed writes a stream, because an encoder's EncodeAll would make it
// a channel. With a concurrency of one, a stream needs none.
func appendCompressed(b, body []byte) []byte {
	e := <-encoders
	defer func() { encoders <- e }()
	if e == nil {
		e, _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(window), zstd.WithEncoderConcurrency(1)) // valid options
	}
	out := bytes.NewBuffer(binary.AppendUvarint(b, uint64(len(body))))
	e.ResetContentSize(out, int64(len(body)))
	// Neither fails: the size is right, and a Buffer takes every write.
	_, _ = e.Write(body)
	_ = e.Close()
	b = out.Bytes()
	*out = bytes.Buffer{} // The idle encoder must not keep the record in memory.
	return b
}

func expand(body []byte, limit int) ([]byte, error) {
	size, n := binary.Uvarint(body)
	if n <= 0 {
		return nil, ErrDamaged
	}
	if size > uint64(limit) {
		return nil, fmt.Errorf("the record expands to %d bytes, over the size limit", size)
	}
	frame := body[n:]
	if size > max(trustedSize, trustedRatio*uint64(len(frame))) && !expandsTo(frame, int64(size)) {
		return nil, ErrDamaged
	}
	// The decoder is faster with a little room past the end.
	plain, err := decoder.DecodeAll(frame, make([]byte, 0, size+32))
	if err != nil || uint64(len(plain)) != size {
		return nil, ErrDamaged
	}
	return plain, nil
}

// expandsTo counts what frame expands to, and keeps no more than a window of it.
func expandsTo(frame []byte, size int64) bool {
	d, err := zstd.NewReader(bytes.NewReader(frame), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(trustedSize))
	if err != nil {
		return false
	}
	defer d.Close()
	n, err := io.Copy(io.Discard, io.LimitReader(d, size+1))
	return err == nil && n == size
}
