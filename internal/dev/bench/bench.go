package main

import (
	"fmt"
	"io"
	"math"
	"regexp"
	"runtime"
	"slices"
	"time"
)

// bench is one run of the command.
type bench struct {
	out       io.Writer
	rounds    int
	span      time.Duration
	only      *regexp.Regexp
	profiling bool
	backlog   int // of abandoned orders

	world
	title, printedTitle string
}

// failure carries an error out of a measurement, none of which can go on.
type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func (b *bench) run() (err error) {
	defer b.close()
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			err = r.error
		default:
			panic(r)
		}
	}()
	for _, table := range []struct {
		title string
		rows  func()
	}{
		{"Targets", b.targets},
		{"Ledger", b.ledgers},
		{"Steps", b.steps},
		{"Resuming", b.resuming},
		{"Stores", b.stores},
		{"Callers", b.callers},
		{"Sizes", b.sizes},
		{"Fingerprint", b.fingerprints},
		{"Client", b.clients},
		{"Adapters", b.adapters},
		{"Features", b.features},
		{"Streams", b.streams},
	} {
		b.title = table.title
		table.rows()
	}
	return nil
}

// side is one of the two things that a row compares.
type side bool

const (
	baseline side = false
	library  side = true
)

// row measures both sides in turns and prints their medians.
func (b *bench) row(name, unit string, measure func(side) float64) {
	if !b.only.MatchString(b.title + "/" + name) {
		return
	}
	samples := map[side][]float64{}
	for round := range b.rounds {
		first := side(round%2 == 0)
		for _, s := range []side{first, !first} {
			if s == library || !b.profiling {
				runtime.GC()
				samples[s] = append(samples[s], measure(s))
			}
		}
	}
	b.print(name, unit, median(samples[baseline]), median(samples[library]))
}

func (b *bench) print(name, unit string, base, lib float64) {
	if b.printedTitle != b.title {
		b.printedTitle = b.title
		fmt.Fprintf(b.out, "\n### %s\n\n| Measure | Unit | Baseline | Library | Ratio |\n|---|---|--:|--:|--:|\n", b.title)
	}
	ratio := "–"
	if base > 0 {
		ratio = fmt.Sprintf("%.2f", lib/base)
	}
	fmt.Fprintf(b.out, "| %s | %s | %s | %s | %s |\n", name, unit, figure(base), figure(lib), ratio)
}

// none is the figure of a side that has no such measure.
var none = math.NaN()

func median(samples []float64) float64 {
	if len(samples) == 0 {
		return none
	}
	slices.Sort(samples)
	return samples[len(samples)/2]
}

func figure(v float64) string {
	switch {
	case math.IsNaN(v):
		return "–"
	case v >= 100 || v == math.Trunc(v):
		return fmt.Sprintf("%.0f", v)
	default:
		return fmt.Sprintf("%.1f", v)
	}
}

// nanosPerCall times fn for a round.
func (b *bench) nanosPerCall(fn func()) float64 {
	calls, start := 0, time.Now()
	for step := 1; time.Since(start) < b.span/2; step = min(2*step, 1024) {
		for range step {
			fn()
		}
		calls += step
	}
	return float64(time.Since(start)) / float64(calls)
}
