# Alert rules for one XCE cluster. Scrape every controller: each reports its own role, even while no leader answers.
# For several clusters, give each a label of its own, and add "by (that label)" to each max, min and sum.
groups:
  - name: xce
    rules:
      - alert: XceNoLeader
        expr: max(xce_controller_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so no job is accepted or started. Run 'xce doctor' on a controller.
      - alert: XceNoQuorum
        expr: max(xce_journal_quorum) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Too few NATS servers are running to write the journal.
      - alert: XceNoControllerReports
        expr: absent(xce_controller_up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Every controller is down, or none is scraped.
      - alert: XceControllerDown
        expr: xce_controller_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The controller on {{ $labels.instance }} does not answer.
      - alert: XceNoStandby
        expr: sum(xce_controller_standby) == 0 and max(xce_controller_leader) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No controller could take over from the leader. 'xce cluster hosts' says why.
      - alert: XceStandbyBehind
        expr: min_over_time(xce_replication_lag_messages[5m]) > 1000
        labels: {severity: warning}
        annotations:
          summary: The standby on {{ $labels.instance }} is behind, which would delay a failover.
      - alert: XceJournalCopyBehind
        expr: max(xce_journal_current_replicas) < max(xce_journal_replicas)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A NATS server is down or behind. 'xce doctor' on a controller names it.
      - alert: XceHostsUnavailable
        expr: max(xce_hosts{state="unavailable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some hosts take no jobs. 'xce cluster hosts' says why.
      - alert: XceMixedVersions
        expr: count(count by (version) (xce_nodes)) > 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: An upgrade is unfinished. 'xce cluster hosts' shows each machine's version.
