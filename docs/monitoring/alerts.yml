# Prometheus alert rules for Corelane. They expect one job for each cluster, named corelane.
# corelane_health_problems is the verdict of `corelane cluster`, and every kind of it raises an alert.
groups:
  - name: corelane
    rules:
      - alert: CorelaneNodeDown
        expr: up{job="corelane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Check its process and its log."
      - alert: CorelaneNodeNotReady
        expr: corelane_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs but does not serve. /readyz says why."
      - alert: CorelaneNoController
        expr: min by (job) (corelane_health_problems{kind="no-controller"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No controller is active, so no failure is handled. Start a majority of them."
      - alert: CorelaneOfflinePartitions
        expr: max by (job) (corelane_health_problems{kind="offline"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have no leader. Start a broker that was in their ISR."
      - alert: CorelaneUnderMinIsr
        expr: max by (job) (corelane_health_problems{kind="under-min-isr"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions refuse acks=all. corelane cluster names the missing replicas."
      - alert: CorelaneUnderReplicated
        expr: max by (job) (corelane_health_problems{kind="under-replicated"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions lack a replica. corelane cluster names the broker."
      - alert: CorelaneRefusingClients
        expr: max by (job, kind) (corelane_health_problems{kind=~"certificate-expired|connection-limit|coordinator-failed|disk-stalled|leader-disk-full|leader-unreachable|stalled|too-few-brokers"}) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Clients are refused: {{ $labels.kind }}. corelane cluster names the brokers and partitions."
      - alert: CorelaneUnhealthy
        expr: max by (job, kind) (corelane_health_problems{kind=~"broker-fenced|broker-unreachable|controller-down|slow-broker|unknown-fault"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cluster is unhealthy: {{ $labels.kind }}. corelane cluster names the node."
      - alert: CorelaneUnevenLeaders
        expr: max by (job) (corelane_cluster_warnings) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "One broker leads far more than its share. Run corelane cluster rebalance."
      - alert: CorelaneIsrFlapping
        expr: sum by (job) (changes(corelane_isr_shrinks_total[15m])) > 8
        labels: {severity: warning}
        annotations:
          summary: "Replicas keep leaving ISRs. corelane cluster names the slow broker."
      - alert: CorelaneDamagedReplica
        expr: max by (job) (corelane_health_problems{kind="damaged"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions have a copy that is not repaired. corelane cluster names the broker; check its disk."
      - alert: CorelaneDiskFilling
        expr: corelane_disk_free_bytes / corelane_disk_size_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is over 85% full. Lower retention or add space."
      - alert: CorelaneDiskFull
        expr: max by (job) (corelane_health_problems{kind="disk-full"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} brokers have a full disk. corelane cluster names them; delete records or add space."
      - alert: CorelaneDiskOffline
        expr: max by (job) (corelane_health_problems{kind="disk-offline"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} brokers have a data directory offline. corelane_disk_offline names it; replace the disk and restart the node."
      - alert: CorelaneSlowDisk
        expr: histogram_quantile(0.99, rate(corelane_append_stage_duration_seconds_bucket{stage="disk"}[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 250 ms. corelane tune measures the disk."
      - alert: CorelaneShardSaturated
        expr: rate(corelane_shard_cpu_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is over 90% busy. Spread the load over more partitions, cores or brokers."
      - alert: CorelaneConsumerFallingBehind
        expr: corelane_consumer_lag_records > 10000 and deriv(corelane_consumer_lag_records[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} falls ever further behind on {{ $labels.topic }}."
      # Longer than any producer may ask for, with the default transaction.max.timeout.ms.
      - alert: CorelaneHangingTransaction
        expr: corelane_oldest_transaction_age_seconds > 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A transaction on {{ $labels.instance }} holds read_committed consumers back. Run corelane transactions find-hanging."
      - alert: CorelaneCertificateExpiring
        expr: corelane_certificate_expiry_timestamp_seconds - time() > 0 < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} certificate {{ $labels.subject }} on {{ $labels.instance }} expires in {{ $value | humanizeDuration }}. Replace its file."
      # Codes that mean a fault of the cluster. Clients meet most others in normal work.
      - alert: CorelaneRequestsFailing
        expr: sum by (job, request, error) (rate(corelane_request_errors_total{error=~"KAFKA_STORAGE_ERROR|NOT_ENOUGH_REPLICAS.*|REQUEST_TIMED_OUT|UNKNOWN_SERVER_ERROR"}[2m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.request }} keeps failing with {{ $labels.error }}. corelane top --sort errors names the clients."
      - alert: CorelaneRequestsDenied
        expr: sum by (job, error) (rate(corelane_request_errors_total{error=~".*_AUTHORIZATION_FAILED|SASL_AUTHENTICATION_FAILED|UNSUPPORTED_.*", request!="ApiVersions"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients keep being refused with {{ $labels.error }}. The brokers' logs name them."
      - alert: CorelaneTopicFailing
        expr: sum by (job, topic) (rate(corelane_topic_errors_total[5m])) / sum by (job, topic) (rate(corelane_topic_requests_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the requests for {{ $labels.topic }} fail. corelane top --sort errors names the clients."
      - alert: CorelaneUserThrottled
        expr: sum by (job, user) (rate(corelane_user_throttled_seconds_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} is held back by a quota over half of the time. corelane top --sort throttled names the clients."
