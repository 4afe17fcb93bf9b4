// Package redisstore keeps records in Redis 7.0 or later, or in Valkey:
// standalone, behind Sentinel or a sharding proxy, or as a Cluster.
//
// A stock Redis loses records in a crash, a failover or a flush. The store notices
// that, puts back what its process remembers, and dates the loss. The manual's
// docs/redis.md says what this means for a service. The rest of this comment is the
// protocol, for those who change the store or want to check it.
//
// # The invariant
//
// Each Redis master holds a marker, the hash idem:marker:N. The marker names an epoch:
// a stretch of time in which that master has lost nothing. Its roster lists the stores
// that may hold records. Each [Store] keeps its own recent writes in a write log, which
// never decides a call.
//
// A claim is granted only in an open epoch. An epoch opens only when every store on the
// roster has put all of its records back, or has been silent for 10 s.
//
// A claim counts if its store knew the epoch to be open before sending it, the epoch check
// behind it in the same pipeline passed, and the store was still in that epoch after logging
// it. So a granted claim is either in Redis or in its store's next put-back.
//
// # What it assumes
//
//   - One master at a time serves a key, and what survives a loss is an earlier state of it.
//   - A new epoch learns the roster from the marker's surviving copy, or from a store that
//     arrives within its first 1.5 s.
//   - A store that joins is seen by another within 0.3 s, if there are others. It claims
//     nothing before then.
//   - Some losses leave a sign that does not last: a clock step that is undone, an eviction
//     before a restart, or older data loaded into the same process. A store that was there
//     before must send a heartbeat while the sign is there.
//   - Each store's monotonic clock runs at about the right rate. No wait uses Redis's clock.
//
// # States
//
// An epoch begins closed: it grants no claim, but answers that Redis has are replayed. It
// opens when its pause is over and no store is awaited, and never closes again. A loss
// begins another epoch. A store on the roster is one of these:
//
//   - inherited: the marker's copy lists it, and the epoch waits for it. It becomes awaited
//     when it is heard or another store names it, and is dropped if a store knows that it had left.
//   - awaited: the epoch waits until it says that everything is back.
//   - ready: it has put everything back.
//   - left: its guard has closed, and nobody waits for it. While its process lives it still
//     puts back, and its next claim makes it ready.
//
// Any store is dropped after 10 s of silence. The pause is 1.5 s, or 1 s once a store from before
// the loss has reported. Both run on the epoch's own clock. Each heartbeat advances that by the time
// since its store's last one, up to a second, so an outage of Redis counts as nobody's silence.
//
// # Noticing
//
// Each store sends a heartbeat four times a second, and an epoch check with each batch of claims.
// Both leave the store's stamp in the marker: the time of sending, on the store's clock. A heartbeat
// begins a new epoch if:
//
//   - the marker is gone;
//   - run_id has changed, or master_replid has for any reason but a first or last replica;
//   - the store's stamp is older than one that Redis has acknowledged;
//   - evicted_keys has changed;
//   - Redis's clock has gained 1 s on the store's (a store that has just started compares wall
//     clocks, and allows 10 s);
//   - an epoch has opened without this store.
//
// The epoch check fails on the same signs, and its claim is then sent again after a heartbeat.
// Where INFO is forbidden, a lost script stands for a new run_id. A backward step of Redis's
// clock delays nothing, and existing records last that much longer.
//
// # Putting back
//
// A store writes its claims, and then its answers from the newest to the oldest. Each round trip
// carries an epoch check, and is repeated until that passes. The store then reports the roster that
// it knew before the loss, and is ready. Last, it adds its resumable claims to the index again.
//
// If the marker's copy has the store's stamp, Redis has all that the store logged before it. The
// epoch then waits only for the later answers, and the earlier ones are checked afterwards.
//
// An old record may be in the way, as may a claim that was sent too early. Renewals and put-backs
// set a claim's granted bit, which tells it from one that was too early.
//
//	In the way                      It is replaced by
//	an answer                       nothing, unless both answers had no claim
//	any other record                an answer, or a claim that is still running
//	the same owner's claim          that owner's latest write
//	a granted claim                 a claim whose lease ended later
//	any other claim, or a release   a claim that Redis may have lost
//
// After a clock step, answers get their full lifetime back. Claims get new versions, so that nobody
// who saw one as lapsed can take it over. Once a minute a store looks up 32 of its unknown claims, so
// as not to bring back one that was settled.
//
// # Dating
//
// A server that has died puts nothing back. So each granted claim carries the date of the last loss,
// in [store.Record.VouchedSince], and the guard treats an older call as unknown. It adds 100 ms to a
// key's age for the time in transit.
//
// The date is fixed when the epoch opens. If all stores from before the loss have reported, it is
// when the last of them saw the old data. If one was dropped, or none has reported, it is when the
// epoch began. A store that no other knows of, and that dies first, can make it too early.
//
// A claim also carries an earlier date, [store.Record.PutBackSince], since which everything has been put
// back. It is the latest, over the stores that report, of when each first saw the present roster, and of
// the last write that its log had no room for. If a store is dropped, or none reports, it is the date of
// the loss.
//
// The first marker on a Redis that an earlier release has used takes the date from that release's key
// idem:epoch:N. If there are only records, it takes the start of the Redis process, unless that has been
// flushed, has evicted, or has a second replication ID. For a rollback, a store writes each date to
// idem:epoch:N, unless a server of that release keeps the key.
//
// # The marker's fields
//
//	epoch, cause            the epoch's random name, and why it began
//	run, replid, evicted    the server's run_id, master_replid and evicted_keys
//	inspected               when a check last read those
//	clock, pause, due       the epoch's clock, the end of the pause, and when to look at the whole roster next
//	at, wall                Redis's time and the sender's at the last heartbeat
//	age                     the epoch's age, which ignores backward steps
//	?NAME, @NAME, #NAME     a store's state, when it was last heard, and its stamp
//	roster, rev             the names in order, and a count of their changes; a store fetches the names when that changes
//	size, stale, merged     the roster's length, whether it must be rebuilt, and the last one that a store reported
//	copyEpoch, copyRev      the epoch and rev of the copy that survived
//	survivor, seen, unseen  whether a store from before has reported, the date so far, and the earliest date if none does
//	lost                    the date, counted from the epoch's beginning; it is set when the epoch opens
//	kept                    the date since which everything has been put back, counted in the same way
//
// Times are in milliseconds, and stamps in microseconds. The marker expires 30 days after the last
// store has gone. The decisions that stores share are in epoch.lua, and the others in rules.go.
//
// # How it is tested
//
// TestSchedules runs the store's own scripts against a model of Redis on a fake clock. Each
// seeded schedule draws 25 events, which overlap under load and keep to the assumptions above.
// Redis is flushed, restarted, failed over or restored, evicts, or steps its clock. Servers
// start, leave and die, and their links stall or are cut. A schedule fails if new keys do not
// resume, or if a key runs twice or gets another answer although it is dated or its server is
// running.
package redisstore
