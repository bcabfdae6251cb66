# For promtool test rules.
rule_files: [../../docs/monitoring/alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      # A restart, and later a broker that stays away. Both survivors give the whole verdict.
      - series: corelane_health_problems{job="corelane", instance="a", kind="under-replicated"}
        values: 0 7 7 0 0 0 7x10
      - series: corelane_health_problems{job="corelane", instance="b", kind="under-replicated"}
        values: 0 7 7 0 0 0 7x10
      - series: corelane_health_problems{job="corelane", instance="a", kind="offline"}
        values: 0x5 2x10
      - series: corelane_health_problems{job="corelane", instance="b", kind="offline"}
        values: 0x5 2x10
      - series: corelane_health_problems{job="corelane", instance="a", kind="coordinator-failed"}
        values: 0x5 1x10
      - series: corelane_isr_shrinks_total{job="corelane", instance="a"}
        values: 0 500x4 1000x10
      - series: corelane_oldest_transaction_age_seconds{job="corelane", instance="a"}
        values: 600+60x15
    alert_rule_test:
      - {eval_time: 10m, alertname: CorelaneHangingTransaction}
      - eval_time: 12m
        alertname: CorelaneHangingTransaction
        exp_alerts:
          - exp_labels: {job: corelane, instance: a, severity: critical}
            exp_annotations:
              summary: A transaction on a holds read_committed consumers back. Run corelane transactions find-hanging.
      - {eval_time: 3m, alertname: CorelaneUnderReplicated}
      - {eval_time: 12m, alertname: CorelaneIsrFlapping}
      - eval_time: 12m
        alertname: CorelaneUnderReplicated
        exp_alerts:
          - exp_labels: {job: corelane, severity: warning}
            exp_annotations:
              summary: 7 partitions lack a replica. corelane cluster names the broker.
      - eval_time: 7m
        alertname: CorelaneOfflinePartitions
        exp_alerts:
          - exp_labels: {job: corelane, severity: critical}
            exp_annotations:
              summary: 2 partitions have no leader. Start a broker that was in their ISR.
      - eval_time: 7m
        alertname: CorelaneRefusingClients
        exp_alerts:
          - exp_labels: {job: corelane, kind: coordinator-failed, severity: critical}
            exp_annotations:
              summary: "Clients are refused: coordinator-failed. corelane cluster names the brokers and partitions."
  - interval: 1m
    input_series:
      # The first is 14 days away after 10 minutes. The second has long expired, and is not in use.
      - series: corelane_certificate_expiry_timestamp_seconds{job="corelane", instance="a", role="own", subject="CN=a"}
        values: 1210200x30
      - series: corelane_certificate_expiry_timestamp_seconds{job="corelane", instance="a", role="trusted", subject="CN=old"}
        values: 0x30
      - series: corelane_request_errors_total{job="corelane", instance="a", request="Produce", error="NOT_ENOUGH_REPLICAS"}
        values: 0+60x30
      # One failover, and what clients meet in normal work.
      - series: corelane_request_errors_total{job="corelane", instance="a", request="Produce", error="REQUEST_TIMED_OUT"}
        values: 0x14 5000x15
      - series: corelane_request_errors_total{job="corelane", instance="a", request="Heartbeat", error="REBALANCE_IN_PROGRESS"}
        values: 0+600x30
      - series: corelane_request_errors_total{job="corelane", instance="a", request="ApiVersions", error="UNSUPPORTED_VERSION"}
        values: 0+600x30
      - series: corelane_request_errors_total{job="corelane", instance="a", request="Fetch", error="TOPIC_AUTHORIZATION_FAILED"}
        values: 0+60x30
      - series: corelane_topic_errors_total{job="corelane", instance="a", topic="orders"}
        values: 0+60x30
      - series: corelane_topic_requests_total{job="corelane", instance="a", topic="orders"}
        values: 0+100x30
      - series: corelane_topic_errors_total{job="corelane", instance="a", topic="audit"}
        values: 0+60x30
      - series: corelane_topic_requests_total{job="corelane", instance="a", topic="audit"}
        values: 0+1000x30
      - series: corelane_user_throttled_seconds_total{job="corelane", instance="a", user="User:greedy"}
        values: 0+50x30
      - series: corelane_user_throttled_seconds_total{job="corelane", instance="a", user="User:modest"}
        values: 0+5x30
    alert_rule_test:
      - {eval_time: 9m, alertname: CorelaneCertificateExpiring}
      - eval_time: 20m
        alertname: CorelaneCertificateExpiring
        exp_alerts:
          - exp_labels: {job: corelane, instance: a, role: own, subject: CN=a, severity: warning}
            exp_annotations:
              summary: The own certificate CN=a on a expires in 13d 23h 50m 0s. Replace its file.
      - eval_time: 21m
        alertname: CorelaneRequestsFailing
        exp_alerts:
          - exp_labels: {job: corelane, request: Produce, error: NOT_ENOUGH_REPLICAS, severity: warning}
            exp_annotations:
              summary: Produce keeps failing with NOT_ENOUGH_REPLICAS. corelane top --sort errors names the clients.
      - eval_time: 20m
        alertname: CorelaneRequestsDenied
        exp_alerts:
          - exp_labels: {job: corelane, error: TOPIC_AUTHORIZATION_FAILED, severity: warning}
            exp_annotations:
              summary: Clients keep being refused with TOPIC_AUTHORIZATION_FAILED. The brokers' logs name them.
      - eval_time: 20m
        alertname: CorelaneTopicFailing
        exp_alerts:
          - exp_labels: {job: corelane, topic: orders, severity: warning}
            exp_annotations:
              summary: Over a quarter of the requests for orders fail. corelane top --sort errors names the clients.
      - eval_time: 20m
        alertname: CorelaneUserThrottled
        exp_alerts:
          - exp_labels: {job: corelane, user: "User:greedy", severity: warning}
            exp_annotations:
              summary: User:greedy is held back by a quota over half of the time. corelane top --sort throttled names the clients.
