package main

import (
	"errors"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
)

// No error here quotes an address. Where one is malformed, any part of it may
// belong to the password, whatever the parser took that part for.

const encodeHint = "percent-encode any of @ / ? # % & or a space in a name or password"

// hasStrayAt reports whether a URL has an @ that does not end its user and
// password. The rest of the password would be read, and printed, as the host or
// the database.
func hasStrayAt(address string) bool {
	_, rest, isURL := strings.Cut(address, "://")
	last := strings.LastIndexByte(rest, '@')
	return isURL && last >= 0 && strings.ContainsAny(rest[:last], "@/?#")
}

// parseRedis returns a client for a URL, and contacts nothing.
func parseRedis(address string) (redis.UniversalClient, error) {
	u, err := url.Parse(address)
	switch {
	case err != nil || hasStrayAt(address):
		return nil, errors.New("it is not a valid URL; " + encodeHint)
	case !slices.Contains([]string{"redis", "rediss", "unix"}, u.Scheme):
		return nil, errors.New("it must start with redis://, rediss:// or unix://")
	case u.Scheme != "unix" && u.Hostname() == "":
		return nil, errors.New("it has no host")
	}
	rdb, err := newRedisClient(address, u.Query())
	if err != nil && u.Query().Has("password") {
		return nil, errors.New("a parameter or the database number is wrong; " + encodeHint)
	}
	return rdb, err
}

func newRedisClient(address string, query url.Values) (redis.UniversalClient, error) {
	switch {
	case query.Has("master_name"):
		opts, err := redis.ParseFailoverURL(address)
		if err != nil {
			return nil, err
		}
		if opts.ReplicaOnly || opts.RouteByLatency || opts.RouteRandomly {
			return nil, errors.New("it routes commands to replicas, and only the master decides")
		}
		opts.ContextTimeoutEnabled = true
		return redis.NewFailoverClient(opts), nil
	case query.Has("addr"):
		return newClusterClient(address)
	default:
		opts, err := redis.ParseURL(address)
		if err != nil {
			return nil, err
		}
		opts.ContextTimeoutEnabled = true
		return redis.NewClient(opts), nil
	}
}

func newClusterClient(address string) (redis.UniversalClient, error) {
	opts, err := redis.ParseClusterURL(address)
	if err != nil {
		return nil, err
	}
	opts.ContextTimeoutEnabled = true
	return redis.NewClusterClient(opts), nil
}

var settingName = regexp.MustCompile(`^[\w.]+$`)

func parsePostgres(address string) (*pgxpool.Config, error) {
	malformed := errors.New(`it is neither a postgres:// URL nor "name=value" settings; in a URL, ` + encodeHint)
	if strings.HasPrefix(address, "postgres") && hasStrayAt(address) {
		return nil, malformed
	}
	cfg, err := pgxpool.ParseConfig(address)
	if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		// Between the address and the inner error is pgx's own fixed wording.
		parseErr.ConnString = ""
		cause, _, _ := strings.Cut(strings.TrimPrefix(parseErr.Error(), "cannot parse ``: "), " (")
		return nil, errors.New(cause + "; in a URL, " + encodeHint)
	}
	if err != nil {
		return nil, malformed
	}
	// A connection error repeats these, and a slip can put the password in one:
	// "user= password=x" names the user "password=x".
	conn := cfg.ConnConfig
	values := append(slices.Collect(maps.Values(conn.RuntimeParams)), conn.Host, conn.User, conn.Database)
	if slices.ContainsFunc(values, credentials.MatchString) {
		return nil, malformed
	}
	for name := range conn.RuntimeParams {
		if !settingName.MatchString(name) {
			return nil, malformed
		}
	}
	return cfg, nil
}
