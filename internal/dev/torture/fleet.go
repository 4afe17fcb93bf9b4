package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/dev/servers"
)

const fleetSize = 3

// fate is how a server process ended.
type fate uint8

const (
	closedCleanly fate = iota
	killed
	gaveUp
)

// fleet is the server processes. One goroutine at a time may use it.
type fleet struct {
	spec  serverSpec // of the latest process
	slots []*slot
	fates map[processID]fate
}

// slot is an address, and the process that serves it for now. The socket stays
// open in between, so that nothing else can take the port.
type slot struct {
	addr   string
	socket *os.File

	id     processID
	cmd    *exec.Cmd
	proc   *servers.Process
	stderr bytes.Buffer
}

// listen leaves whatever it has opened to close, after an error too.
func (f *fleet) listen(spec serverSpec) error {
	f.spec, f.fates = spec, map[processID]fate{}
	for range fleetSize {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			return err
		}
		socket, err := listener.File()
		if err = errors.Join(err, listener.Close()); err != nil {
			return err
		}
		f.slots = append(f.slots, &slot{addr: listener.Addr().String(), socket: socket})
		f.spec.Fleet = append(f.spec.Fleet, listener.Addr().String())
	}
	return nil
}

// start gives each slot a new process, and returns once they serve.
func (f *fleet) start(ctx context.Context, slots ...*slot) error {
	for _, s := range slots {
		f.spec.Process++
		if err := s.start(ctx, f.spec); err != nil {
			return fmt.Errorf("starting process %d: %w", f.spec.Process, err)
		}
	}
	return nil
}

// startTogether is start for every slot at once.
func (f *fleet) startTogether(ctx context.Context) error {
	var starts errgroup.Group
	for _, s := range f.slots {
		f.spec.Process++
		spec := f.spec
		starts.Go(func() error { return s.start(ctx, spec) })
	}
	return starts.Wait()
}

func (s *slot) start(ctx context.Context, spec serverSpec) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	specJSON, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	ready, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ready.Close()

	s.stderr.Reset()
	cmd := exec.Command(self)
	// In a build with the race detector, a race must end the process where it
	// will be noticed, and a clean exit must not take a second.
	cmd.Env = append(os.Environ(), serverEnv+"="+string(specJSON), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = stdout, &s.stderr, []*os.File{s.socket}
	proc, err := servers.Spawn(cmd)
	_ = stdout.Close() // The child has its own.
	if err != nil {
		return err
	}
	s.id, s.cmd, s.proc = spec.Process, cmd, proc

	defer context.AfterFunc(ctx, proc.Kill)()
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		proc.Kill()
		return s.died()
	}
	return nil
}

// stop signals each slot's process and waits for it. Any ending but the one
// asked for is an error, which is also how an earlier crash comes to light.
func (f *fleet) stop(ctx context.Context, sig syscall.Signal, slots ...*slot) error {
	for _, s := range slots {
		s.proc.Signal(sig)
	}
	for _, s := range slots {
		select {
		case <-s.proc.Exited():
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(2 * patience):
			return fmt.Errorf("process %d did not stop", s.id)
		}
		switch status := s.cmd.ProcessState.Sys().(syscall.WaitStatus); {
		case sig == syscall.SIGKILL && status.Signal() == sig:
			f.fates[s.id] = killed
		case (sig == stopHastily || sig == stopInTime) && status.ExitStatus() == exitGaveUp:
			f.fates[s.id] = gaveUp
		case sig != syscall.SIGKILL && status.ExitStatus() == 0:
			f.fates[s.id] = closedCleanly
		default:
			return s.died()
		}
	}
	return nil
}

// replace stops a slot's process and starts another.
func (f *fleet) replace(ctx context.Context, sig syscall.Signal, s *slot) error {
	if err := f.stop(ctx, sig, s); err != nil {
		return err
	}
	return f.start(ctx, s)
}

func (s *slot) died() error {
	return fmt.Errorf("process %d ended with %v\n%s", s.id, s.cmd.ProcessState, &s.stderr)
}

func (f *fleet) close() {
	for _, s := range f.slots {
		if s.proc != nil {
			s.proc.Kill()
		}
		_ = s.socket.Close() // It holds nothing to lose.
	}
}
