package fingerprint

import (
	"cmp"
	"iter"
	"math/bits"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Some clients write a zero out. A build that has the field drops it while
// parsing, and a build that lacks the field keeps it, so the two hash different
// bytes. Neither can hash as the other does: the first no longer sees the zero,
// and the second cannot tell whether it matters, as it does in an optional field.
//
// So when digests differ, a search hashes other encodings of the request, and
// looks for the one that the other build saw. Each differs from the request only
// in zeros that mean nothing to this build. That is why a match is never wrong,
// and why the limits below can only lead to a refusal.
const (
	// The search ends when it has hashed searchBytes, but not before minTries.
	searchBytes = 1 << 20
	minTries    = 16
	maxTries    = 1024

	// The search ends with combinations of the maxCombined likeliest zeros. There
	// are hundreds, and a request that really differs pays for each one. So it tries
	// as many as fit in combinationBytes, but at least minCombinations.
	maxCombined      = 9
	combinationBytes = 8 << 10
	minCombinations  = 40
)

// zero is a zero-valued field that the other build may have hashed differently.
type zero struct {
	path *path
	num  protowire.Number
	// encoded is the field as a client writes it out, to be added where it is
	// absent. It is nil for a field that this build lacks, which is to be dropped.
	encoded []byte
	// rank is lower for the fields that two builds are likelier to differ in. It is 0
	// for a field that this build lacks, and 1 for the newest field of a message.
	rank int
}

// differsOnlyInZeros reports whether another build could have computed other
// from the request of s.
func (s Sum) differsOnlyInZeros(other Sum) bool {
	if s.request == nil {
		return false
	}
	var ignore Ignore
	if s.ignore != nil {
		ignore = *s.ignore
	}
	t, err := newTemplate(s.request.ProtoReflect(), ignore)
	if err != nil {
		return false
	}
	canonical := t.encode(nil)
	if hash(canonical) != s.Sorted {
		return false // the request has changed since Of read it
	}

	tries, hashed := 0, 0
	for zeros := range candidates(t.paths, max(minCombinations, combinationBytes/(len(canonical)+1))) {
		encoded := t.encode(zeros)
		if d := hash(encoded); d == other.Sorted || d == other.GoOrder {
			return true
		}
		tries++
		hashed += len(encoded)
		if tries == maxTries || tries >= minTries && hashed >= searchBytes {
			break
		}
	}
	return false
}

// candidates yields the sets of zeros to try, the likeliest first.
func candidates(paths []*path, maxCombinations int) iter.Seq[[]zero] {
	var unknown []zero
	var absentByPath [][]zero
	for _, p := range paths {
		unknown = append(unknown, p.unknownZeros()...)
		absentByPath = append(absentByPath, p.absentZeros())
	}
	all := slices.Concat(unknown, slices.Concat(absentByPath...))
	slices.SortStableFunc(all, func(a, b zero) int { return cmp.Compare(a.rank, b.rank) })

	return func(yield func([]zero) bool) {
		// The other build has every field that this one lacks.
		if len(unknown) > 1 && !yield(unknown) {
			return
		}
		// The builds differ in one field.
		for i := range all {
			if !yield(all[i : i+1]) {
				return
			}
		}
		// The other build lacks the last few fields of one message.
		for _, absent := range absentByPath {
			for n := 2; n <= len(absent); n++ {
				if !yield(absent[:n]) {
					return
				}
			}
		}
		for zeros := range combinations(all[:min(len(all), maxCombined)], maxCombinations) {
			if !yield(zeros) {
				return
			}
		}
	}
}

// combinations yields up to limit sets of two or more zeros, in order of the sum
// of their ranks. Each set is valid until the next.
func combinations(zeros []zero, limit int) iter.Seq[[]zero] {
	// A set is a bit mask over zeros.
	sums := make([]int, 1<<len(zeros))
	for set := uint(1); set < uint(len(sums)); set++ {
		sums[set] = sums[set&(set-1)] + zeros[bits.TrailingZeros(set)].rank
	}
	return func(yield func([]zero) bool) {
		var members []zero
		for want := range sums[len(sums)-1] + 1 {
			for set, sum := range sums {
				if sum != want || bits.OnesCount(uint(set)) < 2 {
					continue
				}
				members = members[:0]
				for rest := uint(set); rest != 0; rest &= rest - 1 {
					members = append(members, zeros[bits.TrailingZeros(rest)])
				}
				limit--
				if !yield(members) || limit == 0 {
					return
				}
			}
		}
	}
}

// unknownZeros returns the zeros in fields that this build lacks.
func (p *path) unknownZeros() (zeros []zero) {
	slices.Sort(p.unknown)
	for _, num := range slices.Compact(p.unknown) {
		zeros = append(zeros, zero{path: p, num: num})
	}
	return zeros
}

// absentZeros returns the zeros that parsing may have dropped. The highest
// number is first, since a new field usually takes the next one.
func (p *path) absentZeros() []zero {
	firstRank := 1
	if p.layout.md.FullName().Parent() == "google.protobuf" {
		firstRank += maxCombined // these types gain no fields
	}
	zeros := make([]zero, 0, len(p.layout.zeros))
	for _, z := range p.layout.zeros {
		if p.present[z.num] < p.messages {
			z.path, z.rank = p, firstRank+len(zeros)
			zeros = append(zeros, z)
		}
	}
	return zeros
}

// meaninglessZeros returns the fields of md in which a zero is the same as no
// value, with the highest number first.
func meaninglessZeros(md protoreflect.MessageDescriptor) (zeros []zero) {
	for i := range md.Fields().Len() {
		fd := md.Fields().Get(i)
		if encoded := meaninglessZero(fd); encoded != nil {
			zeros = append(zeros, zero{num: fd.Number(), encoded: encoded})
		}
	}
	slices.SortFunc(zeros, func(a, b zero) int { return cmp.Compare(b.num, a.num) })
	return zeros
}

// meaninglessZero returns the field with a zero written out, or nil if that
// would parse to something other than the field's absence.
func meaninglessZero(fd protoreflect.FieldDescriptor) []byte {
	if fd.HasPresence() || fd.Message() != nil {
		return nil
	}
	typ, size := wireType(fd.Kind()), 1
	switch {
	case fd.IsList() && typ == protowire.BytesType:
		return nil
	case fd.IsList():
		typ = protowire.BytesType // packed, with no items
	case typ == protowire.Fixed32Type:
		size = 4
	case typ == protowire.Fixed64Type:
		size = 8
	}
	return append(protowire.AppendTag(nil, fd.Number(), typ), make([]byte, size)...)
}

// isLoneZero reports whether the fields of one number are a single one that is
// zero or empty. Several zeros are a list, and the second one's tag is not zero.
func isLoneZero(run []byte) bool {
	_, _, tagSize := protowire.ConsumeTag(run)
	return tagSize > 0 && !slices.ContainsFunc(run[tagSize:], func(b byte) bool { return b != 0 })
}
