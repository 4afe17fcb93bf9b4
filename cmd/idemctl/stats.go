package main

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/store"
)

func (a *app) statsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stats",
		Short: "Count records and bytes, by state and by time to expiry",
		Long: `Count records and their bytes, by state and by time to expiry.

It reads the whole store a page at a time, with progress on stderr, so the counts
of a busy store are close but not exact. Bytes are the records' data, without the
store's own overhead. A released record is a free key that is remembered briefly.`,
		Example: `  idemctl stats
  idemctl stats --json | jq .states.unknown.records`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.stats(cmd.Context()) },
	}
}

type tally struct {
	Records int64 `json:"records"`
	Bytes   int64 `json:"bytes"`
}

func (t *tally) add(e store.Entry) { t.Records, t.Bytes = t.Records+1, t.Bytes+int64(e.Size) }

func (t *tally) row(name string) []string {
	return []string{name, strconv.FormatInt(t.Records, 10), strconv.FormatInt(t.Bytes, 10)}
}

type expiryBand struct {
	Band  string `json:"band"`
	under time.Duration
	tally
}

type statistics struct {
	Total  tally `json:"total"`
	States struct {
		Running  tally `json:"running"`
		Unknown  tally `json:"unknown"`
		Done     tally `json:"done"`
		Released tally `json:"released"`
	} `json:"states"`
	Expiry []*expiryBand `json:"expires_in"`
}

func (s *statistics) add(e store.Entry) {
	s.Total.add(e)
	switch {
	case e.State == store.Done:
		s.States.Done.add(e)
	case e.State == store.Released:
		s.States.Released.add(e)
	case e.Lease > 0:
		s.States.Running.add(e)
	default:
		s.States.Unknown.add(e)
	}
	for _, band := range s.Expiry {
		if e.TTL <= band.under {
			band.add(e)
			return
		}
	}
}

func (a *app) stats(ctx context.Context) error {
	st, err := a.openStore(ctx)
	if err != nil {
		return err
	}
	s := statistics{Expiry: []*expiryBand{
		{Band: "0-1m", under: time.Minute},
		{Band: "1m-1h", under: time.Hour},
		{Band: "1h-6h", under: 6 * time.Hour},
		{Band: "6h-24h", under: 24 * time.Hour},
		{Band: "1d-7d", under: 7 * 24 * time.Hour},
		{Band: "7d+", under: math.MaxInt64},
	}}
	for e, err := range a.records(ctx, st) {
		if err != nil {
			return fmt.Errorf("after %d records: %w", s.Total.Records, err)
		}
		s.add(e)
	}
	rows := [][]string{
		{"STATE", "RECORDS", "BYTES"},
		s.States.Running.row("running"), s.States.Unknown.row("unknown"), s.States.Done.row("done"),
		s.States.Released.row("released"), s.Total.row("total"),
		{}, {"EXPIRES IN", "RECORDS", "BYTES"},
	}
	for _, band := range s.Expiry {
		rows = append(rows, band.row(band.Band))
	}
	return a.print(s, rows)
}
