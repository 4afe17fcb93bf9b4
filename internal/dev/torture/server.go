package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
)

// What the command and its server processes agree on.
const (
	// serverEnv holds a serverSpec as JSON, and makes the program a server.
	serverEnv = "IDEMPOTENCY_TORTURE_SERVER"
	// listenerFD is the first of exec.Cmd's ExtraFiles.
	listenerFD = 3

	stopGracefully = syscall.SIGTERM
	// stopHastily gives Shutdown too little time for slow handlers and failed saves.
	stopHastily = syscall.SIGUSR1
	// stopInTime gives it enough to cancel hung handlers and save how they end.
	stopInTime = syscall.SIGUSR2
	exitGaveUp = 3
)

var shutdownLimits = map[os.Signal]time.Duration{stopGracefully: patience, stopHastily: lease / 10, stopInTime: 4 * lease}

var errGaveUp = errors.New("gave up in Close")

type serverSpec struct {
	Process   processID
	Endpoints endpoints
	Ledger    ledger
	Broken    breakage
	// Fleet has the address of every server.
	Fleet     []string
	Forgetful *redisAddress // set in a loss round
}

// serverMain returns a server process's exit status.
func serverMain(specJSON string) int {
	var spec serverSpec
	err := json.Unmarshal([]byte(specJSON), &spec)
	if err == nil && spec.Forgetful != nil {
		err = serveThroughLoss(spec)
	} else if err == nil {
		err = serve(spec)
	}
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.Is(err, errGaveUp) {
		return exitGaveUp
	}
	return exitFailure
}

// must ends a server that cannot use the ledger, since the checks would then
// rest on false evidence. The command reports the exit.
func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "the ledger failed:", err)
		os.Exit(exitFailure)
	}
}

func serve(spec serverSpec) error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, stopGracefully, stopHastily, stopInTime)
	listener, err := net.FileListener(os.NewFile(listenerFD, "listener"))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	// The store may be in the middle of a fault.
	conn, err := backoff.Retry(ctx, func() (*connection, error) { return spec.Endpoints.connect(ctx) },
		backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)))
	if err != nil {
		return err
	}

	peers, err := dialFleet(spec.Fleet)
	if err != nil {
		return err
	}
	defer peers.Close()

	svc := &service{
		bank: bank{spec.Ledger, spec.Broken == breakNoVoid}, conn: conn, downstream: testpb.NewAnnotatedClient(peers), broken: spec.Broken,
	}
	w := &recorder{process: spec.Process, ledger: spec.Ledger}
	svc.recorder = w // before the guard, which resumes orders at once
	guard, err := newGuard(spec, conn.store, svc)
	if err != nil {
		return err
	}
	w.guard = guard
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(w.intercept, guard.UnaryServerInterceptor()), grpc.NumStreamWorkers(lanes))
	testpb.RegisterBankServer(srv, svc)
	testpb.RegisterAnnotatedServer(srv, svc)
	testpb.RegisterShopServer(srv, svc)
	failed := make(chan error, 1)
	go func() { failed <- srv.Serve(listener) }()
	fmt.Println("ready")

	select {
	case err := <-failed:
		return err
	case sig := <-stop:
		return shutDown(srv, w, shutdownLimits[sig])
	}
}

func newGuard(spec serverSpec, st store.Store, svc *service) (*idempotency.Guard, error) {
	if spec.Broken == breakOwnerCheck {
		st = ownerless{st}
	}
	opts := []idempotency.Option{idempotency.WithStoreTimeout(storeTimeout), idempotency.WithLogger(slog.New(slog.DiscardHandler)), encrypted}
	for method, kind := range callKinds {
		if method == asStep {
			continue
		}
		if method == byDefault && spec.Broken == breakUnsafePolicy {
			kind.options = rerunning
		}
		opts = append(opts, idempotency.ForMethod(string(method), append([]idempotency.Option{
			idempotency.WithDefaults(), // in place of any policy in the schema
			idempotency.WithRequiredKey(), idempotency.WithLease(lease), idempotency.WithGrace(grace), idempotency.WithWait(duplicateWait),
			idempotency.WithMaxAbandoned(maxAbandoned),
		}, kind.options(svc)...)...))
	}
	return idempotency.New(recordedStore{st, spec.Ledger}, idempotency.HeaderScope(callerHeader), opts...)
}

func shutDown(srv *grpc.Server, w *recorder, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	if err := w.shutDown(ctx, srv); err != nil {
		return fmt.Errorf("%w: %w", errGaveUp, err)
	}
	return nil
}
