package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"google.golang.org/grpc/codes"
)

// ledger is a directory of append-only files that all processes share. The
// kernel orders the appends, so there is no lock for a frozen process to hold,
// and what a process has written survives its death.
type ledger string

const (
	// entrySize divides a page, because a kill can cut a write between pages.
	entrySize = 64
	// opsPerFile keeps the cost of reading a history the same in a run of any length.
	opsPerFile = 16
)

type processID uint32

// callID names one attempt's stay in one server.
type callID struct {
	Process processID
	Serial  uint32
}

// ownerID is the start of a claim's random token.
type ownerID uint64

// attemptID is what both a handler and a reconciler know a claim by.
type attemptID int64

type entryKind uint32

const (
	// claimed: Call is about to send a claim as Owner, in place of Replaces.
	claimed entryKind = iota + 1
	// paid: Call asks the bank for its effect, as Attempt, and will answer Code.
	paid
	// asked: somebody asks the bank whether Attempt has paid.
	asked
	// doubted: Call's handler ended ambiguously.
	doubted
	// outlivedDeadline, outlivedCancel: Call's caller left after the effect.
	outlivedDeadline
	outlivedCancel
	// letGo: Call has returned, and its server has no write left to make for it.
	letGo
	// ordered: Call is about to pay for Item, under the downstream key Leg.
	ordered
	// reran: Call is about to make the downstream calls, or take the steps, of an unknown attempt again.
	reran
	// shed: Call was refused as overloaded.
	shed
	// interrupted: Call's handler hung until a shutdown cancelled it, and did nothing.
	interrupted
	// parked: Call waits at its script's point.
	parked
	// dismissed: the strike is over, and no call need wait for it.
	dismissed
	// beaten: Call's Complete found the key taken, at the isolation level Item.
	beaten
	// checkedStock: Call has charged for an abandoned order, and looks at the stock.
	checkedStock
	// troubled: Call has drawn a scripted failure for an abandoned order.
	troubled
)

// entry is one fact about an operation. Its fields are exported for encoding/binary.
type entry struct {
	Op              opID
	Kind            entryKind
	Code            codes.Code
	Call            callID
	Owner, Replaces ownerID
	Attempt         attemptID
	Leg             opID
	Item            uint32
}

func (e entry) String() string {
	call := fmt.Sprintf("process %d call %d", e.Call.Process, e.Call.Serial)
	switch e.Kind {
	case claimed:
		return fmt.Sprintf("%s claims as %x over %x", call, e.Owner, e.Replaces)
	case paid:
		return fmt.Sprintf("%s pays as attempt %d, for %v", call, e.Attempt, e.Code)
	case asked:
		return fmt.Sprintf("the bank is asked about attempt %d", e.Attempt)
	case doubted:
		return call + " ends ambiguously"
	case outlivedDeadline, outlivedCancel:
		return call + " outlives its caller"
	case ordered:
		return fmt.Sprintf("%s pays for item %d as operation %d", call, e.Item, e.Leg)
	case reran:
		return call + " runs the handler again"
	case shed:
		return call + " is refused as overloaded"
	case interrupted:
		return call + " is cancelled by a shutdown"
	case parked:
		return call + " waits for a strike"
	case dismissed:
		return "the strike is over"
	case beaten:
		return call + " finds its key taken in Complete"
	case checkedStock:
		return call + " looks at the stock"
	case troubled:
		return call + " draws a failure"
	default:
		return call + " lets go"
	}
}

// history is one operation's entries, oldest first.
type history []entry

func (h history) has(kind entryKind, call callID) bool {
	return slices.ContainsFunc(h, func(e entry) bool { return e.Kind == kind && e.Call == call })
}

func (h history) wasRerun() bool {
	return slices.ContainsFunc(h, func(e entry) bool { return e.Kind == reran })
}

// open avoids os.OpenFile, whose attempt to add the file to the poller more than
// doubles the system calls in an append.
func (l ledger) open(op opID) (*os.File, error) {
	path := filepath.Join(string(l), strconv.FormatUint(uint64(op.parent()/opsPerFile), 10))
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_APPEND|syscall.O_CREAT|syscall.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (l ledger) append(e entry) error {
	var buf [entrySize]byte
	if _, err := binary.Encode(buf[:], binary.LittleEndian, &e); err != nil {
		return err
	}
	f, err := l.open(e.Op)
	if err != nil {
		return err
	}
	_, err = f.Write(buf[:])
	return errors.Join(err, f.Close())
}

func (l ledger) history(op opID) (history, error) {
	f, err := l.open(op)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	buf := bytes.NewBuffer(make([]byte, 0, 8*opsPerFile*entrySize))
	if _, err := buf.ReadFrom(f); err != nil {
		return nil, err
	}
	data := buf.Bytes()
	if len(data)%entrySize != 0 {
		return nil, fmt.Errorf("%s ends in part of an entry", f.Name())
	}
	var h history
	for raw := range slices.Chunk(data, entrySize) {
		if opID(binary.LittleEndian.Uint64(raw)) != op {
			continue
		}
		var e entry
		if _, err := binary.Decode(raw, binary.LittleEndian, &e); err != nil {
			return nil, err
		}
		h = append(h, e)
	}
	return h, nil
}
