# Alerts for pgsluice, scraped as the job `pgsluice` at least every 30 s. A herd that is only queued for a moment
# raises none. Test a change with: promtool test rules alerts.test.yml

groups:
  - name: pgsluice
    rules:
      - alert: PgsluiceDown
        expr: up{job="pgsluice"} == 0 or absent(up{job="pgsluice"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "pgsluice cannot be scraped{{ with $labels.instance }} at {{ . }}{{ end }}"

      - alert: PgsluiceBreakerOpen
        expr: max by (server) (pgsluice_breaker_state) == 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} is down or slowed, and gets no transactions"

      - alert: PgsluiceNoHost
        expr: min by (hosts, target) (pgsluice_hosts_in_use) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "None of {{ $labels.hosts }} can serve as {{ $labels.target }}"

      - alert: PgsluiceTwoPrimaries
        expr: max by (hosts) (pgsluice_primaries) > 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "More than one of {{ $labels.hosts }} claims to be the primary"

      - alert: PgsluiceRefusing
        expr: >
          sum by (database) (rate(pgsluice_refused_total[2m]))
          / sum by (database) (rate(pgsluice_transactions_total[2m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transactions for {{ $labels.database }} are refused"

      - alert: PgsluiceLongWaits
        # The histogram leaves out short waits, so the long ones are set against all transactions. Prometheus 3
        # stores the bound as 1.0.
        expr: >
          (
            sum by (database) (rate(pgsluice_queue_wait_seconds_count[2m]))
            - sum by (database) (rate(pgsluice_queue_wait_seconds_bucket{le=~"1(\\.0)?"}[2m]))
          ) / sum by (database) (rate(pgsluice_transactions_total[2m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transactions for {{ $labels.database }} wait over 1 s"

      - alert: PgsluiceMostlyPinned
        expr: >
          sum by (instance, database, user) (pgsluice_pinned)
          / sum by (instance, database, user) (pgsluice_backends) > 0.5
          and sum by (instance, database, user) (pgsluice_queue_length) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.database }} wait while others keep most of its backends"

      - alert: PgsluiceRefusingLogins
        expr: sum by (rule) (rate(pgsluice_logins_refused_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Logins are refused by {{ $labels.rule }}"
