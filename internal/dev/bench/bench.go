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
		{"Proxy", b.proxyCheck},
		{"Steady", b.steady},
		{"Redis", b.redisRates},
		{"Stores", b.stores},
		{"Transports", b.transports},
		{"Sizes", b.sizes},
		{"Steps", b.steps},
		{"Ledger", b.ledgers},
		{"Orders", b.orders},
		{"Features", b.features},
	} {
		b.title = table.title
		table.rows()
	}
	return nil
}

// side is what a server has in front of its handler.
type side int

const (
	baseline side = iota
	library
	unguarded
)

// row names a figure.
type row struct{ name, unit string }

func (b *bench) wanted(rows ...row) bool {
	return slices.ContainsFunc(rows, func(r row) bool { return b.only.MatchString(b.title + "/" + r.name) })
}

// turns calls measure for each side in each round. The sides take turns to go first.
func (b *bench) turns(rounds int, sides []side, measure func(side)) {
	for round := range rounds {
		for i := range sides {
			if s := sides[(round+i)%len(sides)]; s == library || !b.profiling {
				runtime.GC()
				measure(s)
			}
		}
	}
}

// compare prints the median for each row. measure returns one figure for each.
func (b *bench) compare(rounds int, rows []row, measure func(side) []float64) {
	if !b.wanted(rows...) {
		return
	}
	samples := make([][2][]float64, len(rows))
	b.turns(rounds, []side{library, baseline}, func(s side) {
		for i, v := range measure(s) {
			samples[i][s] = append(samples[i][s], v)
		}
	})
	for i, r := range rows {
		b.print(r, quantile(samples[i][baseline], 0.5), quantile(samples[i][library], 0.5))
	}
}

// count is for a figure that does not depend on speed, and so needs only one round.
func (b *bench) count(r row, measure func(side) float64) {
	b.compare(1, []row{r}, func(s side) []float64 { return []float64{measure(s)} })
}

func (b *bench) print(r row, base, lib float64) {
	if b.printedTitle != b.title {
		b.printedTitle = b.title
		fmt.Fprintf(b.out, "\n### %s\n\n| Measure | Unit | Baseline | Library | Ratio |\n|---|---|--:|--:|--:|\n", b.title)
	}
	ratio := "–"
	if base > 0 {
		ratio = fmt.Sprintf("%.2f", lib/base)
	}
	fmt.Fprintf(b.out, "| %s | %s | %s | %s | %s |\n", r.name, r.unit, figure(base), figure(lib), ratio)
}

// none is the figure of a side that has no such measure.
var none = math.NaN()

func quantile(samples []float64, q float64) float64 {
	if len(samples) == 0 {
		return none
	}
	slices.Sort(samples)
	return samples[int(q*float64(len(samples)))]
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
