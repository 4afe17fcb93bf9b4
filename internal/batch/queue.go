package batch

import "time"

// queue holds operations in order of arrival, in groups that each fit a batch.
// The Batcher's mutex guards it and its groups, until they are sent.
type queue[Op any] struct {
	groups []*group[Op]
	// places also counts operations whose callers have left, so that limit bounds the
	// queue's memory through an outage.
	places int
	limit  int
}

// group is operations that leave together, from the first one's arrival to
// their reply.
type group[Op any] struct {
	ops      []*Op // nil where the caller has left
	bytes    int
	deadline time.Time // the latest among the members, so that none cuts another short
	due      bool      // it has a member that is not held
	sent     bool
	done     chan struct{}
	err      error // set before done is closed, if Send did not return
}

func (g *group[Op]) hasRoom(ops, bytes int) bool {
	return len(g.ops)+ops <= maxOps && g.bytes+bytes <= maxBytes
}

// push returns op's group and its place there.
func (q *queue[Op]) push(op *Op, size int, deadline time.Time) (*group[Op], int) {
	if n := len(q.groups); n == 0 || !q.groups[n-1].hasRoom(1, size) {
		q.groups = append(q.groups, &group[Op]{ops: make([]*Op, 0, worthSending), done: make(chan struct{})})
	}
	g := q.groups[len(q.groups)-1]
	g.ops = append(g.ops, op)
	g.bytes += size
	g.deadline = later(g.deadline, deadline)
	q.places++
	return g, len(g.ops) - 1
}

// pop takes the oldest group to be sent, unless there is none or it does not
// fit in one batch with beside, which may be nil.
func (q *queue[Op]) pop(beside *group[Op]) *group[Op] {
	if len(q.groups) == 0 {
		return nil
	}
	g := q.groups[0]
	if beside != nil && !beside.hasRoom(len(g.ops), g.bytes) {
		return nil
	}
	q.groups[0] = nil
	q.groups = q.groups[1:]
	q.places -= len(g.ops)
	g.sent = true
	return g
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
