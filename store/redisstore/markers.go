package redisstore

import (
	"context"
	"errors"
	"maps"
	"strconv"
)

const (
	// maxMarkers is enough keys to reach a master that has a single slot. A prefix
	// with a hash tag puts them all on one master, so the series needs an end.
	maxMarkers = 1 << 17
	// markersEach is enough keys to reach every master of an even Cluster.
	markersEach = 32
)

// markers says which key is each master's marker: the first of one fixed series
// that it holds. So all stores agree on it, and a replica that takes over goes on
// with the same one.
type markers struct {
	byAddr map[string]string
	// masterDown says that the client will not say where some keys are.
	masterDown bool
}

func findMarkers(ctx context.Context, rs *records) (markers, error) {
	masters, err := rs.pipeliner.masters(ctx)
	if err != nil {
		return markers{}, err
	}
	search := func() markers {
		found, limit := markers{byAddr: map[string]string{}}, maxMarkers
		for n := 0; len(found.byAddr) < len(masters) && n < limit; n++ {
			key := rs.prefix + "marker:" + strconv.Itoa(n)
			if addr, err := rs.pipeliner.addrOf(ctx, key); err != nil {
				found.masterDown, limit = true, markersEach*len(masters)
			} else if found.byAddr[addr] == "" {
				found.byAddr[addr] = key
			}
		}
		return found
	}
	// A search during which the client learns of a failover skips the right key.
	first, second := search(), search()
	if !maps.Equal(first.byAddr, second.byAddr) {
		return markers{}, errors.New("the cluster's masters are changing")
	}
	return second, nil
}
