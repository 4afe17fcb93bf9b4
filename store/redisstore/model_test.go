package redisstore_test

import (
	"context"
	"encoding"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	lua "github.com/yuin/gopher-lua"
)

// model is one Redis master for tests on a fake clock. It runs the store's own
// scripts, and can lose data in each of the ways that Redis does.
type model struct {
	mu      sync.Mutex
	data    dataset
	skew    time.Duration // of its clock
	down    bool
	lua     *lua.LState
	scripts map[string]*lua.LFunction

	run, replid, replid2, evicted int
	evicting                      bool
	commands                      int // those of scripts too
}

type dataset map[string]cell

type cell struct {
	text    string
	hash    map[string]string // nil in a string
	expires int64
}

func (d dataset) clone() dataset {
	copied := maps.Clone(d)
	for key, c := range copied {
		if c.hash != nil {
			c.hash = maps.Clone(c.hash)
			copied[key] = c
		}
	}
	return copied
}

// status and replyError are the replies of those types.
type (
	status     string
	replyError string
)

func (e replyError) Error() string { return string(e) }
func (replyError) RedisError()     {}

func newModel() *model {
	m := &model{data: dataset{}, lua: lua.NewState(), scripts: map[string]*lua.LFunction{}, run: 1, replid: 1}
	call := func(raises bool) lua.LGFunction {
		return func(l *lua.LState) int {
			args := make([]string, l.GetTop())
			for i := range args {
				args[i] = l.Get(i + 1).String()
			}
			reply := m.do(args)
			if err, failed := reply.(replyError); failed && raises {
				l.RaiseError("%s", err)
			}
			l.Push(m.toLua(reply))
			return 1
		}
	}
	m.lua.SetGlobal("redis", m.lua.SetFuncs(m.lua.NewTable(), map[string]lua.LGFunction{"call": call(true), "pcall": call(false)}))
	return m
}

func (m *model) change(fn func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fn()
}

func (m *model) snapshot() (d dataset) {
	m.change(func() { d = m.data.clone() })
	return d
}

// load replaces the data and nothing else, as FLUSHALL and DEBUG RELOAD do.
func (m *model) load(d dataset) { m.change(func() { m.data = d.clone() }) }

// resync is REPLICAOF a server that has d, and then REPLICAOF NO ONE.
func (m *model) resync(d dataset) {
	m.change(func() { m.data, m.replid, m.replid2 = d.clone(), m.replid+1, m.replid })
}

// restart is a new process, or another server, that has d.
func (m *model) restart(d dataset) {
	m.change(func() {
		m.data, m.run, m.replid, m.replid2, m.evicted = d.clone(), m.run+1, m.replid+1, 0, 0
		m.down, m.evicting = false, false
		clear(m.scripts)
	})
}

func (m *model) stepClock(by time.Duration) { m.change(func() { m.skew += by }) }

// evict sets a policy that evicts, and drops about a third of the keys.
func (m *model) evict() {
	m.change(func() {
		m.evicting = true
		for key := range m.data {
			if rand.N(3) == 0 {
				delete(m.data, key)
				m.evicted++
			}
		}
	})
}

func (m *model) info() string {
	policy := map[bool]string{false: "noeviction", true: "allkeys-random"}[m.evicting]
	return fmt.Sprintf("# Server\r\nredis_version:7.0.0\r\nrun_id:%d\r\n# Memory\r\nmaxmemory:1000000000\r\nmaxmemory_policy:%s\r\n"+
		"# Stats\r\nevicted_keys:%d\r\n# Replication\r\nrole:master\r\nmaster_replid:%d\r\nmaster_replid2:%d\r\n",
		m.run, policy, m.evicted, m.replid, m.replid2)
}

// do runs one command. The caller holds mu.
func (m *model) do(args []string) any {
	m.commands++
	now := time.Now().Add(m.skew)
	switch name := strings.ToLower(args[0]); name {
	case "time":
		return []any{strconv.FormatInt(now.Unix(), 10), strconv.Itoa(now.Nanosecond() / 1000)}
	case "info":
		return m.info()
	case "config":
		return map[string]string{"maxmemory-policy": map[bool]string{false: "noeviction", true: "allkeys-random"}[m.evicting]}
	case "eval", "evalsha":
		return m.eval(name, args[1], args[2:])
	case "scan":
		return replyError("ERR the model has no SCAN")
	default:
		if c, ok := m.data[args[1]]; ok && c.expires != 0 && c.expires < now.UnixMilli() {
			delete(m.data, args[1])
		}
		return m.doOnKey(name, args[1], args[2:], now.UnixMilli())
	}
}

func (m *model) doOnKey(name, key string, args []string, now int64) any {
	c, exists := m.data[key]
	number := func(i int) int64 { n, _ := strconv.ParseInt(args[i], 10, 64); return n }
	count := map[bool]int64{true: 1}
	field := func(name string) any {
		if value, ok := c.hash[name]; ok {
			return value
		}
		return nil
	}
	if name == "hset" || name == "hincrby" {
		if !exists {
			c.hash = map[string]string{}
			m.data[key] = c
		}
	}
	switch name {
	case "set": // key value [NX [GET]] PX ttl
		onlyNew, get := len(args) > 3, len(args) > 4
		if !onlyNew || !exists {
			m.data[key] = cell{text: args[0], expires: now + number(len(args)-1)}
		}
		switch {
		case get && exists:
			return c.text
		case get, onlyNew && exists:
			return nil
		}
		return status("OK")
	case "get":
		return map[bool]any{true: c.text}[exists]
	case "getrange":
		return c.text[:min(len(c.text), int(number(1))+1)]
	case "strlen":
		return int64(len(c.text))
	case "type":
		return map[bool]status{false: "none", true: "string"}[exists]
	case "exists":
		return count[exists]
	case "del":
		delete(m.data, key)
		return count[exists]
	case "pttl":
		return c.expires - now
	case "pexpire":
		if exists {
			c.expires = now + number(0)
			m.data[key] = c
		}
		return count[exists]
	case "hset":
		before := len(c.hash)
		for i := 0; i < len(args); i += 2 {
			c.hash[args[i]] = args[i+1]
		}
		return int64(len(c.hash) - before)
	case "hincrby":
		n, _ := strconv.ParseInt(c.hash[args[0]], 10, 64)
		c.hash[args[0]] = strconv.FormatInt(n+number(1), 10)
		return n + number(1)
	case "hdel":
		before := len(c.hash)
		delete(c.hash, args[0])
		return int64(before - len(c.hash))
	case "hget":
		return field(args[0])
	case "hstrlen":
		return int64(len(c.hash[args[0]]))
	case "hmget":
		values := make([]any, len(args))
		for i, name := range args {
			values[i] = field(name)
		}
		return values
	case "hgetall":
		var all []any
		for name, value := range c.hash {
			all = append(all, name, value)
		}
		return all
	}
	return replyError("ERR the model has no " + name)
}

func (m *model) eval(command, script string, args []string) any {
	if command == "eval" {
		compiled, err := m.lua.LoadString(script)
		if err != nil {
			return replyError("ERR " + err.Error())
		}
		script = redis.NewScript(script).Hash()
		m.scripts[script] = compiled
	}
	if m.scripts[script] == nil {
		return replyError("NOSCRIPT No matching script")
	}
	keys, _ := strconv.Atoi(args[0])
	for name, values := range map[string][]string{"KEYS": args[1 : 1+keys], "ARGV": args[1+keys:]} {
		table := m.lua.CreateTable(len(values), 0)
		for _, value := range values {
			table.Append(lua.LString(value))
		}
		m.lua.SetGlobal(name, table)
	}
	if err := m.lua.CallByParam(lua.P{Fn: m.scripts[script], NRet: 1, Protect: true}); err != nil {
		return replyError("ERR " + err.Error())
	}
	defer m.lua.Pop(1)
	return fromLua(m.lua.Get(-1))
}

func (m *model) toLua(reply any) lua.LValue {
	table := func(field, value string) lua.LValue {
		t := m.lua.CreateTable(0, 1)
		t.RawSetString(field, lua.LString(value))
		return t
	}
	switch v := reply.(type) {
	case string:
		return lua.LString(v)
	case int64:
		return lua.LNumber(v)
	case status:
		return table("ok", string(v))
	case replyError:
		return table("err", string(v))
	case []any:
		t := m.lua.CreateTable(len(v), 0)
		for _, item := range v {
			t.Append(m.toLua(item))
		}
		return t
	}
	return lua.LFalse
}

func fromLua(value lua.LValue) any {
	switch v := value.(type) {
	case lua.LString:
		return string(v)
	case lua.LNumber:
		return int64(v)
	case *lua.LTable:
		items := make([]any, v.Len())
		for i := range items {
			items[i] = fromLua(v.RawGetInt(i + 1))
		}
		return items
	}
	return nil
}

// link is one client's way to a model. It answers from a go-redis hook, since a real
// connection would stop the fake clock.
type link struct {
	model *model
	// perCommand is the time that each command takes, which makes a put-back last.
	perCommand time.Duration

	mu    sync.Mutex
	until time.Time // the end of a stall or a cut
	cut   bool
	ended atomic.Bool
}

var errLinkDown = errors.New("the connection is broken")

func (l *link) client() *redis.Client {
	neverDial := func(context.Context, string, string) (net.Conn, error) { return nil, errLinkDown }
	rdb := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0", Dialer: neverDial})
	rdb.AddHook(hook(func(ctx context.Context, cmds []redis.Cmder, _ func() error) error {
		replies, err := l.roundTrip(ctx, cmds)
		for i, cmd := range cmds {
			if err != nil {
				cmd.SetErr(err)
			} else {
				setReply(cmd, replies[i])
			}
		}
		return cmds[0].Err()
	}))
	return rdb
}

// disturb breaks the link for d. A stall delivers its requests late, and a cut loses them.
func (l *link) disturb(d time.Duration, cut bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until, l.cut = time.Now().Add(d), cut
}

// end is the death of the link's process. Requests that are on their way may still arrive.
func (l *link) end() { l.ended.Store(true) }

// healthyFor returns how long the link has been well, which is negative while it is not.
func (l *link) healthyFor() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.until)
}

// cross takes one direction of a round trip, and reports whether it gets through.
func (l *link) cross(d time.Duration) bool {
	time.Sleep(d + rand.N(time.Millisecond))
	l.mu.Lock()
	left, cut := time.Until(l.until), l.cut
	l.mu.Unlock()
	if !cut {
		time.Sleep(left)
	}
	return left <= 0 || !cut
}

func (l *link) roundTrip(ctx context.Context, cmds []redis.Cmder) ([]any, error) {
	if l.ended.Load() {
		return nil, redis.ErrClosed
	}
	requests := make([][]string, len(cmds))
	for i, cmd := range cmds {
		requests[i] = wireArgs(cmd)
	}
	replies, failed := make([]any, len(cmds)), make(chan error, 1)
	go func() {
		run := 0
		for i, request := range requests {
			broken := !l.cross(l.perCommand)
			l.model.change(func() {
				// A connection does not outlive its server's process.
				broken = broken || l.model.down || i > 0 && run != l.model.run
				if !broken {
					run, replies[i] = l.model.run, l.model.do(request)
				}
			})
			if broken {
				failed <- errLinkDown
				return
			}
		}
		failed <- map[bool]error{false: errLinkDown}[l.cross(0)]
	}()
	select {
	case err := <-failed:
		return replies, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func wireArgs(cmd redis.Cmder) (args []string) {
	for _, arg := range cmd.Args() {
		switch v := arg.(type) {
		case encoding.BinaryMarshaler:
			data, _ := v.MarshalBinary()
			arg = string(data)
		case []byte:
			arg = string(v)
		case bool:
			arg = map[bool]int{true: 1}[v]
		}
		args = append(args, fmt.Sprint(arg))
	}
	return args
}

func setReply(cmd redis.Cmder, reply any) {
	switch v := reply.(type) {
	case nil:
		cmd.SetErr(redis.Nil)
		return
	case replyError:
		cmd.SetErr(v)
		return
	case status:
		reply = string(v)
	}
	switch c := cmd.(type) {
	case interface{ SetVal(any) }:
		c.SetVal(reply)
	case interface{ SetVal(string) }:
		c.SetVal(reply.(string))
	case interface{ SetVal(int64) }:
		c.SetVal(reply.(int64))
	case interface{ SetVal([]any) }:
		c.SetVal(reply.([]any))
	case *redis.MapStringStringCmd:
		c.SetVal(reply.(map[string]string))
	case *redis.IntSliceCmd:
		for _, n := range reply.([]any) {
			c.SetVal(append(c.Val(), n.(int64)))
		}
	case *redis.InfoCmd:
		sections, section := map[string]map[string]string{}, ""
		for line := range strings.SplitSeq(strings.TrimSpace(reply.(string)), "\r\n") {
			if name, value, ok := strings.Cut(line, ":"); ok {
				sections[section][name] = value
			} else {
				section = line[len("# "):]
				sections[section] = map[string]string{}
			}
		}
		c.SetVal(sections)
	}
}
