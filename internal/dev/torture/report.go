package main

import (
	"fmt"
	"io"
	"slices"
)

// examplesShown is how many violations of each check are printed in full.
const examplesShown = 3

// report adds up rounds, in a column for each store.
type report struct {
	columns    []*column
	total      counts
	violations []violation
}

type column struct {
	kind storeKind
	counts
}

func (rep *report) add(r *round) {
	i := slices.IndexFunc(rep.columns, func(c *column) bool { return c.kind == r.kind })
	if i < 0 {
		i, rep.columns = len(rep.columns), append(rep.columns, &column{kind: r.kind})
	}
	for _, row := range slices.Concat(workRows, faultRows, pointRows, raceRows, unknownRows, violationRows) {
		rep.columns[i].add(row, r.counts.get(row))
		rep.total.add(row, r.counts.get(row))
	}
	rep.violations = append(rep.violations, r.violations...)
}

func (rep *report) print(w io.Writer) {
	if len(rep.columns) == 0 {
		return
	}
	shown := map[row]int{}
	for _, v := range rep.violations {
		shown[v.check]++
		if shown[v.check] <= examplesShown {
			fmt.Fprintf(w, "\n%s: %s\n", v.check, v.detail)
		}
	}

	fmt.Fprintf(w, "\n%-44s", "")
	for _, c := range rep.columns {
		fmt.Fprintf(w, "%10s", c.kind)
	}
	fmt.Fprintf(w, "%10s\n", "total")
	for _, r := range workRows {
		rep.printSum(w, string(r), r)
	}
	rep.printSection(w, "faults", faultRows)
	rep.printSection(w, "calls caught at a point", pointRows)
	rep.printSection(w, "single transactions that lost a race", raceRows)
	rep.printSection(w, "keys left unknown", unknownRows)
	rep.printSection(w, "violations", violationRows)
}

func (rep *report) printSection(w io.Writer, title string, rows []row) {
	fmt.Fprintln(w)
	rep.printSum(w, title, rows...)
	for _, r := range rows {
		rep.printSum(w, "  "+string(r), r)
	}
}

func (rep *report) printSum(w io.Writer, label string, rows ...row) {
	fmt.Fprintf(w, "%-44s", label)
	for _, c := range rep.columns {
		fmt.Fprintf(w, "%10d", c.sum(rows))
	}
	fmt.Fprintf(w, "%10d\n", rep.total.sum(rows))
}
