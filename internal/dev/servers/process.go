package servers

import (
	"os/exec"
	"runtime"
	"syscall"
)

// Process is a child that, on Linux, dies with this process. Its methods are
// safe for concurrent use, and do nothing once it has exited.
type Process struct {
	cmd    *exec.Cmd
	fatal  syscall.Signal
	exited chan struct{}
}

// Spawn starts cmd and waits for it in the background.
func Spawn(cmd *exec.Cmd) (*Process, error) {
	return spawn(cmd, syscall.SIGKILL)
}

func spawn(cmd *exec.Cmd, fatal syscall.Signal) (*Process, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	dieWithParent(cmd.SysProcAttr, fatal)
	p := &Process{cmd: cmd, fatal: fatal, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// To the kernel the parent is the thread that forked. Holding that
		// thread keeps the runtime from ending it, and the child with it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // Being killed is the usual way out.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// Pid returns the process's id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Exited is closed when the process has gone.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Signal sends sig and does not wait for its effect.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.cmd.Process.Signal(sig) // It fails only if the child has exited.
}

// Pause freezes the process. Its sockets stay open and silent.
func (p *Process) Pause() { p.Signal(syscall.SIGSTOP) }

// Resume undoes [Process.Pause].
func (p *Process) Resume() { p.Signal(syscall.SIGCONT) }

// Kill ends the process as a crash would, paused or not, and waits for that.
func (p *Process) Kill() {
	p.Signal(p.fatal)
	p.Resume()
	<-p.exited
}
