# Each alert fires for its cause, and keeps quiet for a near miss.

rule_files: [alerts.yml]

tests:
  - name: an instance stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="pgsluice", instance="a"}', values: 1 0 1 0 0}
    alert_rule_test:
      - {alertname: PgsluiceDown, eval_time: 3m}
      - alertname: PgsluiceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: pgsluice, instance: a}
            exp_annotations: {summary: pgsluice cannot be scraped at a}

  - name: no instance is found
    interval: 1m
    alert_rule_test:
      - alertname: PgsluiceDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: pgsluice}
            exp_annotations: {summary: pgsluice cannot be scraped}

  - name: a whole fleet's open breakers are one alert
    interval: 1m
    input_series:
      - {series: 'pgsluice_breaker_state{instance="a", server="db:5432"}', values: 1 2}
      - {series: 'pgsluice_breaker_state{instance="b", server="db:5432"}', values: 0 2}
    alert_rule_test:
      - {alertname: PgsluiceBreakerOpen, eval_time: 0m}
      - alertname: PgsluiceBreakerOpen
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, server: "db:5432"}
            exp_annotations: {summary: "db:5432 is down or slowed, and gets no transactions"}

  - name: a quick failover is quiet, and a missing or doubled primary is not
    interval: 1m
    input_series:
      - {series: 'pgsluice_hosts_in_use{hosts="a:1,b:1", target="primary"}', values: 1 0 1 0 0}
      - {series: 'pgsluice_primaries{hosts="a:1,b:1", target="primary"}', values: 1 2 1 2 2}
    alert_rule_test:
      - {alertname: PgsluiceNoHost, eval_time: 1m}
      - {alertname: PgsluiceTwoPrimaries, eval_time: 1m}
      - alertname: PgsluiceNoHost
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, hosts: "a:1,b:1", target: primary}
            exp_annotations: {summary: "None of a:1,b:1 can serve as primary"}
      - alertname: PgsluiceTwoPrimaries
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, hosts: "a:1,b:1"}
            exp_annotations: {summary: "More than one of a:1,b:1 claims to be the primary"}

  - name: lasting refusals and waits alert, and one herd does not
    interval: 1m
    input_series:
      - {series: 'pgsluice_transactions_total{database="steady"}', values: 0+1000x10}
      - {series: 'pgsluice_refused_total{database="steady", reason="shed"}', values: 0+20x10}
      - {series: 'pgsluice_queue_wait_seconds_count{database="steady"}', values: 0+300x10}
      - {series: 'pgsluice_queue_wait_seconds_bucket{database="steady", le="1.0"}', values: 0+200x10}
      - {series: 'pgsluice_queue_wait_seconds_bucket{database="steady", le="10.0"}', values: 0+300x10}
      - {series: 'pgsluice_transactions_total{database="herd"}', values: 0+1000x10}
      - {series: 'pgsluice_refused_total{database="herd", reason="shed"}', values: 0x7 500x2}
      - {series: 'pgsluice_queue_wait_seconds_count{database="herd"}', values: 0+900x10}
      - {series: 'pgsluice_queue_wait_seconds_bucket{database="herd", le="1"}', values: 0+890x10}
    alert_rule_test:
      - alertname: PgsluiceRefusing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, database: steady}
            exp_annotations: {summary: 2% of the transactions for steady are refused}
      - alertname: PgsluiceLongWaits
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, database: steady}
            exp_annotations: {summary: 10% of the transactions for steady wait over 1 s}

  - name: pins matter only while others wait
    interval: 1m
    input_series:
      - {series: 'pgsluice_pinned{database="starved", reason="advisory_lock"}', values: 15x12}
      - {series: 'pgsluice_backends{database="starved"}', values: 20x12}
      - {series: 'pgsluice_queue_length{database="starved"}', values: 3x12}
      - {series: 'pgsluice_pinned{database="roomy", reason="advisory_lock"}', values: 15x12}
      - {series: 'pgsluice_backends{database="roomy"}', values: 20x12}
      - {series: 'pgsluice_queue_length{database="roomy"}', values: 0x12}
    alert_rule_test:
      - alertname: PgsluiceMostlyPinned
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, database: starved}
            exp_annotations: {summary: Clients of starved wait while others keep most of its backends}

  - name: logins keep being refused
    interval: 1m
    input_series:
      - {series: 'pgsluice_logins_refused_total{rule="max_clients"}', values: 0+5x10}
      - {series: 'pgsluice_logins_refused_total{rule="admission.logins"}', values: 0x7 900x2}
    alert_rule_test:
      - alertname: PgsluiceRefusingLogins
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, rule: max_clients}
            exp_annotations: {summary: Logins are refused by max_clients}
