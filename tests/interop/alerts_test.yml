# For promtool test rules.
rule_files: [../../docs/monitoring/alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      # A restart, and later a broker that stays away. Both survivors report what is offline.
      - series: corelane_under_replicated_partitions{job="corelane", instance="a", shard="0"}
        values: 0 4 4 0 0 0 4x10
      - series: corelane_under_replicated_partitions{job="corelane", instance="b", shard="1"}
        values: 0 3 3 0 0 0 3x10
      - series: corelane_offline_partitions{job="corelane", instance="a"}
        values: 0x5 2x10
      - series: corelane_offline_partitions{job="corelane", instance="b"}
        values: 0x5 2x10
      - series: corelane_isr_shrinks_total{job="corelane", instance="a"}
        values: 0 500x4 1000x10
    alert_rule_test:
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
