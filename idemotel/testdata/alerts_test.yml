# Each job is named for the one thing that is wrong with it.
rule_files: [../../docs/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'idempotency_unknown_total{job="first-unknown",cause="crash",needs="operator"}', values: 0x15 1x30}
      - {series: 'idempotency_unknown_total{job="first-panic",cause="panic",needs="operator"}', values: 0x15 1x30}
      - {series: 'idempotency_unknown_total{job="new-server",cause="crash",needs="operator"}', values: _x15 1x30}
      - {series: 'idempotency_events_total{job="first-given-up",event="gave_up"}', values: 0x15 1x30}
      - {series: 'idempotency_unfinished_age_seconds{job="backlog"}', values: 3000+60x20 0x30}
      - {series: 'idempotency_events_total{job="first-save",event="save_failed"}', values: 0x15 1x30}
      - {series: 'idempotency_events_total{job="first-lost",event="result_lost"}', values: 0x15 1x30}
      - {series: 'idempotency_unknown_total{job="reconciler",cause="crash",needs="reconciler"}', values: 0+1x20 20x30}
      - {series: 'idempotency_events_total{job="overload",event="overloaded"}', values: 0+50x20 1000x30}
      - {series: 'idempotency_events_total{job="first-loss",event="records_lost"}', values: 0x15 1x30}
      - {series: 'idempotency_events_total{job="reuse",event="key_reused"}', values: 0+5x20 100x30}
      - {series: 'idempotency_events_total{job="late",event="key_cancelled"}', values: 0+5x20 100x30}
      - {series: 'idempotency_store_errors_total{job="errors",operation="claim"}', values: 0+10x20 200x30}
      - {series: 'idempotency_store_duration_seconds_count{job="errors",operation="claim"}', values: 0+100x50}
      - {series: 'idempotency_store_duration_seconds_bucket{job="slow",operation="claim",le="0.25"}', values: 0+50x20 1000+100x30}
      - {series: 'idempotency_store_duration_seconds_bucket{job="slow",operation="claim",le="0.5"}', values: 0+100x20 2000+100x30}
      - {series: 'idempotency_store_duration_seconds_bucket{job="slow",operation="claim",le="+Inf"}', values: 0+100x20 2000+100x30}
      - {series: 'idempotency_saves_pending{job="pending"}', values: 3x20 0x30}
      - {series: 'idempotency_cache_breaker_state{job="breaker"}', values: 2x20 0x30}
      - {series: 'idempotency_redis_keys_evicted_total{job="evicting"}', values: 0x15 1x30}
      - {series: 'idempotency_redis_memory_used_bytes{job="full",node="a"}', values: 90x20 10x30}
      - {series: 'idempotency_redis_memory_limit_bytes{job="full",node="a"}', values: 100x50}
      - {series: 'idempotency_redis_up{job="unseen"}', values: 0x20 1x30}

      - {series: 'idempotency_unknown_total{job="well",cause="crash",needs="operator"}', values: 0x50}
      - {series: 'idempotency_unknown_total{job="well",cause="error",needs="retry"}', values: 0+10x50}
      - {series: 'idempotency_events_total{job="well",event="left_unknown"}', values: 0+10x50}
      - {series: 'idempotency_unknown_total{job="well",cause="crash",needs="reconciler"}', values: 0x14 5 9x35}
      - {series: 'idempotency_events_total{job="well",event="overloaded"}', values: 0x16 900x35}
      - {series: 'idempotency_events_total{job="well",event="replayed"}', values: 0+100x50}
      - {series: 'idempotency_store_errors_total{job="well",operation="claim"}', values: 0x15 1x30}
      - {series: 'idempotency_store_duration_seconds_count{job="well",operation="claim"}', values: 0+100x50}
      - {series: 'idempotency_redis_memory_used_bytes{job="well"}', values: 90x50}
      - {series: 'idempotency_redis_memory_limit_bytes{job="well"}', values: 0x50}
      - {series: 'idempotency_cache_breaker_state{job="well-cache"}', values: 0x50}
      - {series: 'idempotency_redis_keys_evicted_total{job="well-cache"}', values: 0+10x50}
      - {series: 'idempotency_redis_memory_used_bytes{job="well-cache"}', values: 100x50}
      - {series: 'idempotency_redis_memory_limit_bytes{job="well-cache"}', values: 100x50}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="IdempotencyOutcomeUnknown",job="first-unknown"}', value: 1}
          - {labels: '{alertname="IdempotencyOutcomeUnknown",job="first-panic"}', value: 1}
          - {labels: '{alertname="IdempotencyOutcomeUnknown",job="new-server"}', value: 1}
          - {labels: '{alertname="IdempotencyReconcilerFailing",job="reconciler"}', value: 1}
          - {labels: '{alertname="IdempotencyResumeGaveUp",job="first-given-up"}', value: 1}
          - {labels: '{alertname="IdempotencyCallsUnfinished",job="backlog"}', value: 1}
          - {labels: '{alertname="IdempotencyOverloaded",job="overload"}', value: 1}
          - {labels: '{alertname="IdempotencySaveFailed",job="first-save"}', value: 1}
          - {labels: '{alertname="IdempotencyResultLost",job="first-lost"}', value: 1}
          - {labels: '{alertname="IdempotencyRecordsLost",job="first-loss"}', value: 1}
          - {labels: '{alertname="IdempotencyKeyReused",job="reuse"}', value: 1}
          - {labels: '{alertname="IdempotencyKeyCancelled",job="late"}', value: 1}
          - {labels: '{alertname="IdempotencyStoreFailing",job="errors"}', value: 1}
          - {labels: '{alertname="IdempotencyStoreSlow",job="slow"}', value: 1}
          - {labels: '{alertname="IdempotencySavesPending",job="pending"}', value: 1}
          - {labels: '{alertname="IdempotencyCacheBypassed",job="breaker"}', value: 1}
          - {labels: '{alertname="IdempotencyRedisEvicting",job="evicting"}', value: 1}
          - {labels: '{alertname="IdempotencyRedisNearlyFull",job="full"}', value: 1}
          - {labels: '{alertname="IdempotencyRedisUnseen",job="unseen"}', value: 1}
      - expr: count by (cause, severity) (ALERTS{job=~"first-panic|reconciler"})
        eval_time: 18m
        exp_samples:
          - {labels: '{cause="panic",severity="critical"}', value: 1}
          - {labels: '{severity="warning"}', value: 1}
      - expr: count_over_time(ALERTS{job="well",alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []
      - expr: ALERTS
        eval_time: 40m
        exp_samples: []

  # Counters that have stood still for long, and then miss one scrape or many.
  - interval: 1m
    input_series:
      - {series: 'idempotency_unknown_total{job="one",cause="crash",needs="operator"}', values: 1x19 stale 1x40}
      - {series: 'idempotency_events_total{job="one",event="save_failed"}', values: 1x19 stale 1x40}
      - {series: 'idempotency_events_total{job="one",event="result_lost"}', values: 1x19 stale 1x40}
      - {series: 'idempotency_events_total{job="one",event="records_lost"}', values: 1x19 stale 1x40}
      - {series: 'idempotency_unknown_total{job="many",cause="crash",needs="operator"}', values: 1x19 stale _x15 1x25}
      - {series: 'idempotency_unknown_total{job="event-meanwhile",cause="crash",needs="operator"}', values: 1x19 stale _x15 2x25}
    promql_expr_test:
      - expr: count by (job) (count_over_time(ALERTS[40m]))
        eval_time: 55m
        exp_samples:
          - {labels: '{job="event-meanwhile"}', value: 1}
