package servers_test

import (
	"io"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
)

func TestChildDiesWithItsParent(t *testing.T) {
	const role = "IDEMPOTENCY_TEST_PARENT"
	if os.Getenv(role) != "" {
		child := exec.Command("sh", "-c", "printf up; exec sleep 120")
		child.Stdout = os.Stdout
		p, err := servers.Spawn(child)
		must(t, err)
		<-p.Exited()
		return
	}
	r, w, err := os.Pipe()
	must(t, err)
	defer func() { _ = r.Close() }()
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stdout = append(os.Environ(), role+"=1"), w
	parent, err := servers.Spawn(cmd)
	must(t, err)
	defer parent.Kill()
	must(t, w.Close())
	must(t, r.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = io.ReadFull(r, make([]byte, len("up")))
	must(t, err)

	parent.Kill()
	if _, err := io.ReadAll(r); err != nil {
		t.Errorf("the child still holds its output open: %v", err)
	}
}

func TestChildOutlivesTheThreadThatAskedForIt(t *testing.T) {
	cmd := exec.Command("cat")
	in, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	var child *servers.Process
	spawned := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with the goroutine.
		var err error
		child, err = servers.Spawn(cmd)
		spawned <- err
	}()
	must(t, <-spawned)
	defer child.Kill()
	for range 100 {
		_, err := in.Write([]byte{1})
		must(t, err)
		_, err = out.Read([]byte{0})
		must(t, err)
	}
}
