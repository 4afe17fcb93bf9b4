# Prometheus rules for the metrics of package idemotel.
# metrics.md explains the metrics, and operations.md has the runbook.
#
# The rules that fire on one event have a second half, "unless ... offset", for
# an event that came before a new server's first scrape. It looks back over a day,
# so that a server whose scrapes have failed is not taken for a new one.
groups:
  - name: idempotency
    rules:
      # A key that a rerun or a reconciler will settle raises nothing, nor does an unfinished call.
      - alert: IdempotencyOutcomeUnknown
        expr: |
          sum by (job, cause) (
            increase(idempotency_unknown_total{needs="operator"}[10m]) > 0
            or (idempotency_unknown_total{needs="operator"} > 0
              unless idempotency_unknown_total == last_over_time(idempotency_unknown_total[1d] offset 10m))
          )
        labels:
          severity: critical
        annotations:
          summary: A call may or may not have taken effect, and no retry will settle it.
          description: List the keys with `idemctl unknown --cause {{ $labels.cause }}`, find out what happened, and settle them.

      - alert: IdempotencyResumeGaveUp
        expr: |
          sum by (job) (
            increase(idempotency_events_total{event="gave_up"}[10m]) > 0
            or (idempotency_events_total{event="gave_up"} > 0
              unless idempotency_events_total == last_over_time(idempotency_events_total[1d] offset 10m))
          )
        labels:
          severity: critical
        annotations:
          summary: A call is half done, and no server will resume it without an operator.
          description: The server's log names the key and any step. Look at it with `idemctl show`, and settle it.

      - alert: IdempotencyCallsUnfinished
        expr: max by (job) (idempotency_unfinished_age_seconds) > 3600
        labels:
          severity: warning
        annotations:
          summary: A call has been unfinished for over an hour.
          description: A dependency is down, or the call always fails. List such calls with `idemctl unknown`.

      - alert: IdempotencyReconcilerFailing
        expr: sum by (job) (increase(idempotency_unknown_total{needs="reconciler"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A reconciler keeps failing, so retries cannot settle their keys.
          description: The server's log has its error. Mend that, and then list what is left with `idemctl unknown`.

      - alert: IdempotencyOverloaded
        expr: sum by (job) (increase(idempotency_events_total{event="overloaded"}[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: New keys keep being refused, because too many handlers have outlived their callers.
          description: Look for a stalled dependency or deadlines that are too short. If callers leave on purpose, raise WithMaxAbandoned.

      - alert: IdempotencySaveFailed
        expr: |
          sum by (job) (
            increase(idempotency_events_total{event="save_failed"}[10m]) > 0
            or (idempotency_events_total{event="save_failed"} > 0
              unless idempotency_events_total == last_over_time(idempotency_events_total[1d] offset 10m))
          )
        labels:
          severity: warning
        annotations:
          summary: A handler's outcome could not be saved.
          description: The server's log names the key, and says whether the write is being retried.

      - alert: IdempotencyResultLost
        expr: |
          sum by (job) (
            increase(idempotency_events_total{event="result_lost"}[10m]) > 0
            or (idempotency_events_total{event="result_lost"} > 0
              unless idempotency_events_total == last_over_time(idempotency_events_total[1d] offset 10m))
          )
        labels:
          severity: critical
        annotations:
          summary: A retry could not be given its stored answer.
          description: Look for a missing encryption key, or an answer over the size limit.

      - alert: IdempotencyRecordsLost
        expr: |
          sum by (job) (
            increase(idempotency_events_total{event="records_lost"}[10m]) > 0
            or (idempotency_events_total{event="records_lost"} > 0
              unless idempotency_events_total == last_over_time(idempotency_events_total[1d] offset 10m))
          )
        labels:
          severity: warning
        annotations:
          summary: Redis restarted, failed over, was flushed or evicted keys, and may have lost records.
          description: Each server's log says what it put back. If a server had stopped before that, look for repeats of its calls.

      - alert: IdempotencyKeyReused
        expr: sum by (job) (increase(idempotency_events_total{event="key_reused"}[10m])) > 10
        labels:
          severity: warning
        annotations:
          summary: Clients send one key with different requests.
          description: The audit log names the callers. A field that changes between retries needs WithIgnoredFields.

      - alert: IdempotencyKeyCancelled
        expr: sum by (job) (increase(idempotency_events_total{event="key_cancelled"}[10m])) > 10
        labels:
          severity: warning
        annotations:
          summary: Calls keep arriving after their keys were cancelled.
          description: Look for calls that are held up on their way, or for a client that sends a key again after cancelling it.

      - alert: IdempotencyStoreFailing
        expr: |
          sum by (job) (rate(idempotency_store_errors_total[5m]))
            / sum by (job) (rate(idempotency_store_duration_seconds_count[5m])) > 0.01
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Over 1% of store calls fail, so keyed calls are being refused.
          description: The server's log has the store's error.

      - alert: IdempotencyStoreSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, le) (rate(idempotency_store_duration_seconds_bucket{operation!="scan"}[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One store call in a hundred takes over 250 ms.
          description: A first call makes two store calls, and is refused if its claim times out.

      - alert: IdempotencySavesPending
        expr: idempotency_saves_pending > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Answers exist only in this server's memory.
          description: Bring the store back. Restarting the server first leaves those keys unknown.

      - alert: IdempotencyCacheBypassed
        expr: idempotency_cache_breaker_state > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The cache is failing, so the primary store takes every replay.
          description: Answers are still right. Bring Redis back before the load matters.

      # A server that has a breaker uses Redis as a cache, which may fill and evict.
      - alert: IdempotencyRedisEvicting
        expr: |
          max by (job, node) (
            increase(idempotency_redis_keys_evicted_total[10m]) > 0
            unless on (job, instance) idempotency_cache_breaker_state
          )
        labels:
          severity: critical
        annotations:
          summary: Redis is evicting keys. New keys are refused or, with WithEvictionRisk, can run twice.
          description: Set maxmemory-policy to noeviction, and add memory or shorten the TTL.

      - alert: IdempotencyRedisNearlyFull
        expr: |
          max by (job, node) (
            idempotency_redis_memory_used_bytes / (idempotency_redis_memory_limit_bytes > 0) > 0.8
            unless on (job, instance) idempotency_cache_breaker_state
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Redis has used over 80% of its memory, and refuses new keys when it is full.
          description: Add memory or shorten the TTL. `idemctl stats` shows when records expire.

      - alert: IdempotencyRedisUnseen
        expr: idempotency_redis_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Redis does not answer INFO, so its memory and evictions are not being watched.
          description: Check that every master is up, and that the server's Redis user may run INFO.
