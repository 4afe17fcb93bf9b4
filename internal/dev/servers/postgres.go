package servers

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
)

// Postgres is a PostgreSQL cluster of its own. Its Kill is an immediate
// shutdown, so Restart goes through crash recovery.
type Postgres struct {
	// Addr is the server's host and port.
	Addr string
	// URL names the database "postgres", as a superuser with no password.
	URL string

	daemon
	databases atomic.Int64
}

// StartPostgres creates a cluster and returns once it serves. A setting looks
// like "fsync=off". Without any, durability is PostgreSQL's default and 300
// connections are allowed.
func StartPostgres(settings ...string) (*Postgres, error) {
	binary, initdb, err := postgresBinaries()
	if err != nil {
		return nil, err
	}
	account, err := unprivileged()
	if err != nil {
		return nil, err
	}
	// SIGKILL would leave backends and shared memory behind.
	p := &Postgres{daemon: daemon{binary: binary, ready: "ready to accept connections", fatal: syscall.SIGQUIT, user: account}}
	return p.start(settings, func(data string) error {
		create := p.command(initdb, "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
		if out, err := create.CombinedOutput(); err != nil {
			return fmt.Errorf("initdb: %w\n%s", err, out)
		}
		return nil
	})
}

// start has create fill the data directory, and runs the server on it.
func (p *Postgres) start(settings []string, create func(data string) error) (*Postgres, error) {
	err := p.launch(1, func() error {
		data := filepath.Join(p.dir, "data")
		p.args = []string{
			"-D", data, "-h", host, "-p", p.ports[0].String(), "-c", "unix_socket_directories=",
			"-c", "max_connections=300", // A standby must allow as many as its primary.
		}
		for _, setting := range settings {
			p.args = append(p.args, "-c", setting)
		}
		return create(data)
	})
	if err != nil {
		return nil, err
	}
	p.Addr = p.ports[0].addr()
	p.URL = p.urlOf("postgres")
	return p, nil
}

// postgresBinaries finds a server and the initdb of the same version.
func postgresBinaries() (server, initdb string, err error) {
	if server, err = LookPath("postgres"); err != nil {
		return "", "", err
	}
	if server, err = filepath.EvalSymlinks(server); err != nil {
		return "", "", err
	}
	initdb, err = LookPath(filepath.Join(filepath.Dir(server), "initdb"))
	return server, initdb, err
}

// unprivileged returns the account for servers that refuse to run as root, or
// nil if this process's own will do.
func unprivileged() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	account, err := user.Lookup("nobody")
	if err != nil {
		return nil, fmt.Errorf("finding an unprivileged user: %w", err)
	}
	// On macOS these are negative.
	uid, err := strconv.ParseInt(account.Uid, 10, 64)
	if err != nil {
		return nil, err
	}
	gid, err := strconv.ParseInt(account.Gid, 10, 64)
	if err != nil {
		return nil, err
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, nil
}

func (p *Postgres) urlOf(database string) string {
	return "postgres://postgres@" + p.Addr + "/" + database + "?sslmode=disable"
}

// NewDatabase creates an empty database and returns its URL. It is safe for
// concurrent use, and much quicker than starting another cluster.
func (p *Postgres) NewDatabase() (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	name := fmt.Sprintf("db%d", p.databases.Add(1))
	// The root's tests import this package, so a driver here would be in every user's go.sum.
	createdb := exec.CommandContext(ctx, filepath.Join(filepath.Dir(p.binary), "createdb"), "--maintenance-db", p.URL, name)
	if out, err := createdb.CombinedOutput(); err != nil {
		return "", fmt.Errorf("createdb: %w\n%s", err, out)
	}
	return p.urlOf(name), nil
}

// PgBouncer is a pooler in transaction mode.
type PgBouncer struct {
	// Addr is the pooler's host and port. It serves every database: see [Via].
	Addr string
	// URL names the database "postgres" through the pooler.
	URL string

	daemon
}

// StartPgBouncer starts a pooler in front of pg and returns once it serves. A
// setting looks like "default_pool_size=4".
func StartPgBouncer(pg *Postgres, settings ...string) (*PgBouncer, error) {
	binary, err := LookPath("pgbouncer")
	if err != nil {
		return nil, err
	}
	b := &PgBouncer{daemon: daemon{binary: binary, ready: "process up", fatal: syscall.SIGKILL, user: pg.user}}
	err = b.launch(1, func() error {
		config, err := b.writeConfig("pgbouncer.ini", append([]string{
			"[databases]",
			fmt.Sprintf("* = host=%s port=%s user=postgres", host, pg.ports[0]),
			"[pgbouncer]",
			"listen_addr = " + host,
			"listen_port = " + b.ports[0].String(),
			"unix_socket_dir =",
			"auth_type = any",
			"pool_mode = transaction",
			"max_client_conn = 500",
		}, settings...))
		b.args = []string{config}
		return err
	})
	if err != nil {
		return nil, err
	}
	b.Addr = b.ports[0].addr()
	b.URL = Via(pg.URL, b.Addr)
	return b, nil
}
