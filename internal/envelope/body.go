package envelope

import "encoding/binary"

// AppendText appends text's length as a varint, and then its bytes.
func AppendText[T string | []byte](b []byte, text T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

// Reader takes a record's body apart. After its first error it returns zero
// values. It allocates nothing, so a damaged length costs no memory.
type Reader struct {
	rest []byte
	err  error
}

// NewReader returns a reader whose results share memory with body.
func NewReader(body []byte) Reader { return Reader{rest: body} }

// Fail stops the reader with err, unless it has stopped already.
func (r *Reader) Fail(err error) {
	if r.err == nil {
		r.rest, r.err = nil, err
	}
}

// OK reports whether all has gone well so far.
func (r *Reader) OK() bool { return r.err == nil }

// More reports whether there are bytes left.
func (r *Reader) More() bool { return len(r.rest) > 0 }

// End returns the first error. Bytes that were not read count as one.
func (r *Reader) End() error {
	if r.More() {
		r.Fail(ErrDamaged)
	}
	return r.err
}

// Number reads a varint.
func (r *Reader) Number() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.Fail(ErrDamaged)
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

// Bytes reads n bytes.
func (r *Reader) Bytes(n uint64) []byte {
	if n > uint64(len(r.rest)) {
		r.Fail(ErrDamaged)
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

// Text reads what [AppendText] wrote.
func (r *Reader) Text() []byte { return r.Bytes(r.Number()) }

// Rest reads all that is left.
func (r *Reader) Rest() []byte { return r.Bytes(uint64(len(r.rest))) }
