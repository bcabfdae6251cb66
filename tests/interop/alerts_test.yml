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
