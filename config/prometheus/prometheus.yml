# Prometheus for the compose stack. Herds are brief, so it looks more often than is usual.

global:
  scrape_interval: 2s
  evaluation_interval: 2s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: pgsluice
    # Each instance by its own address: through a load balancer their counters would be mixed up.
    dns_sd_configs:
      - {names: [pgsluice], type: A, port: 9127, refresh_interval: 5s}
