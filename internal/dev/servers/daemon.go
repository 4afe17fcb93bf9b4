package servers

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

var errPortTaken = errors.New("its port is taken")

// daemon is a server that keeps its ports and directory from one run to the next.
type daemon struct {
	binary string
	args   []string
	// ready is what the server logs once it serves. Reading that, unlike
	// dialling, cannot mistake a stranger on the port for the server.
	ready string
	fatal syscall.Signal
	user  *syscall.Credential
	dir   string
	ports []port

	mu   sync.Mutex
	proc *Process
}

// launch gives d a directory and ports, has configure fill in the rest, and
// runs it. After an error nothing is left behind.
func (d *daemon) launch(ports int, configure func() error) error {
	var err error
	for range 5 {
		if err = d.allocate(ports); err == nil {
			err = configure()
		}
		if err == nil {
			err = d.run()
		}
		if err == nil {
			return nil
		}
		d.Close()
		if !errors.Is(err, errPortTaken) {
			break
		}
	}
	return err
}

func (d *daemon) allocate(ports int) error {
	d.ports = nil
	for range ports {
		p, err := reservePort()
		if err != nil {
			return err
		}
		d.ports = append(d.ports, p)
	}
	var err error
	if d.dir, err = os.MkdirTemp("", "idempotency-"+filepath.Base(d.binary)+"-"); err != nil {
		return err
	}
	return d.own(d.dir)
}

func (d *daemon) own(path string) error {
	if d.user == nil {
		return nil
	}
	return os.Chown(path, int(d.user.Uid), int(d.user.Gid))
}

func (d *daemon) writeConfig(name string, lines []string) (string, error) {
	path := filepath.Join(d.dir, name)
	if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o600); err != nil {
		return "", err
	}
	return path, d.own(path)
}

func (d *daemon) command(binary string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Dir = d.dir
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: d.user}
	return cmd
}

func (d *daemon) run() error {
	log, err := os.Create(d.logPath())
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd := d.command(d.binary, d.args...)
	cmd.Stdout, cmd.Stderr = log, log
	proc, err := spawn(cmd, d.fatal)
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.proc = proc
	d.mu.Unlock()
	if err := d.awaitReady(proc); err != nil {
		proc.Kill()
		return fmt.Errorf("starting %s: %w\n%s", d.binary, err, d.Log())
	}
	return nil
}

func (d *daemon) awaitReady(proc *Process) error {
	timeout := time.After(patience)
	for !strings.Contains(d.Log(), d.ready) {
		select {
		case <-proc.Exited():
			if strings.Contains(d.Log(), "Address already in use") {
				return errPortTaken
			}
			return errors.New("it exited")
		case <-timeout:
			return errors.New("it never became ready")
		case <-time.After(5 * time.Millisecond):
		}
	}
	return nil
}

func (d *daemon) logPath() string { return filepath.Join(d.dir, "server.log") }

func (d *daemon) process() *Process {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.proc
}

// Log returns what the server has printed since it last started.
func (d *daemon) Log() string {
	log, err := os.ReadFile(d.logPath())
	if err != nil {
		return err.Error()
	}
	return string(log)
}

// Pid returns the id of the server's main process. Restart changes it.
func (d *daemon) Pid() int { return d.process().Pid() }

// Running reports whether the server's process exists, paused or not.
func (d *daemon) Running() bool {
	select {
	case <-d.process().Exited():
		return false
	default:
		return true
	}
}

// Kill ends the server as a crash would, and returns once it has gone.
func (d *daemon) Kill() {
	if proc := d.process(); proc != nil {
		proc.Kill()
	}
}

// Restart kills the server if it is running, and starts it with the same port,
// directory and settings. It must not overlap another Restart or Close.
func (d *daemon) Restart() error {
	d.Kill()
	return d.run()
}

// Close kills the server and removes its files. It may be called again.
func (d *daemon) Close() {
	d.Kill()
	for _, p := range d.ports {
		p.release()
	}
	_ = os.RemoveAll(d.dir) // At worst, litter in the temporary directory.
}
