package main

import (
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

// database is a rig on PostgreSQL with empty tables.
type database struct {
	*rig
	url   string
	cache string        // the address of Redis, or "" for none
	admin *pgxpool.Pool // with no delay
}

// database puts PostgreSQL, and the cache if there is one, delay away.
func (w *world) database(cached bool, delay time.Duration) database {
	server := started(w, &w.postgresServer, func() (*servers.Postgres, error) { return servers.StartPostgres() })
	db := database{rig: new(rig), url: server.URL}
	db.admin = db.connect()
	must(db.admin.Exec(background, "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"+textbookTable+";"+ledgerTable))
	check(pgstore.Migrate(background, db.admin))

	distant := func(addr string) string {
		if delay == 0 {
			return addr
		}
		return db.proxy(addr, delay).Addr
	}
	db.url = servers.Via(server.URL, distant(server.Addr))
	if cached {
		check(db.client(w.redis().Addr).FlushAll(background).Err())
		db.cache = distant(w.redis().Addr)
	}
	return db
}

func (db database) connect() *pgxpool.Pool {
	cfg := must(pgxpool.ParseConfig(db.url))
	cfg.MaxConns = 16
	pool := must(pgxpool.NewWithConfig(background, cfg))
	db.add(pool.Close)
	return pool
}

// open returns a store on pool, and the same behind the cache if there is one.
func (db database) open(pool *pgxpool.Pool) (*pgstore.Store, store.Store) {
	pg := must(pgstore.New(background, pool))
	db.add(pg.Close)
	if db.cache == "" {
		return pg, pg
	}
	cached := tiered.New(redisstore.NewCache(db.client(db.cache)), pg)
	db.caches = append(db.caches, cached)
	return pg, cached
}

func (db database) number(query string) (n int) {
	check(db.admin.QueryRow(background, query).Scan(&n))
	return n
}

func (w *world) onPostgres(s side) *rig { return w.database(false, 0).replicas(s) }
func (w *world) onTiered(s side) *rig   { return w.database(true, 0).replicas(s) }

func (db database) replicas(s side) *rig {
	db.replica = func() grpc.UnaryServerInterceptor {
		if s == baseline {
			return postgresTextbook(db.connect()).intercept
		}
		_, st := db.open(db.connect())
		return db.guard(st)
	}
	return db.rig
}
