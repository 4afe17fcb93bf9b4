// Command bench measures the library beside the textbook design, on real
// servers that it starts on loopback. Every call goes through a real client and
// server, and the two sides take turns. It prints Markdown tables.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"time"
)

func main() {
	proxyIfAsked()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	b := &bench{out: os.Stdout}
	flag.IntVar(&b.rounds, "rounds", 5, "rounds for each figure")
	flag.DurationVar(&b.span, "time", 250*time.Millisecond, "length of a round")
	flag.IntVar(&b.backlog, "backlog", 0, "also resume this many abandoned orders, among 100 times as many finished keys")
	only := flag.String("only", "", "measure only the rows whose \"table/row\" matches this regular expression")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this file, and leave the baseline out")
	flag.Parse()
	if b.rounds < 1 || b.span <= 0 || flag.NArg() > 0 {
		return errors.New("-rounds and -time must be positive, and there are no arguments")
	}
	var err error
	if b.only, err = regexp.Compile(*only); err != nil {
		return fmt.Errorf("-only: %w", err)
	}
	if *profile != "" {
		f, err := os.Create(*profile)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
		b.profiling = true
	}
	fmt.Printf("%s, %d cores, %d rounds of %v\n", runtime.Version(), runtime.GOMAXPROCS(0), b.rounds, b.span)
	return b.run()
}
