# PostgreSQL, pgsluice, a herd of app workers and Prometheus:
#   docker compose up --scale worker=20
#   psql postgres://app:demo@127.0.0.1:6432/app
# The status page is at http://127.0.0.1:9127, and the alerts at http://127.0.0.1:9090/alerts.
# The password is no secret, so ports are published on loopback only.

x-images: &images
  RUST_IMAGE: ${RUST_IMAGE:-rust:1.91-slim-bookworm}
  RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:bookworm-slim}

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:18}
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: demo
      POSTGRES_DB: app
    healthcheck:
      # Over TCP, because the image's first-run set-up answers on the Unix socket before it is done.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=app]
      interval: 2s
      retries: 30

  pgsluice:
    build: {context: ., target: pgsluice, args: *images}
    environment:
      PGSLUICE_URL: postgres://app:demo@postgres/app
    ports:
      - 127.0.0.1:${POOLER_PORT:-6432}:6432
      - 127.0.0.1:${HTTP_PORT:-9127}:9127
    read_only: true
    cap_drop: [ALL]
    # Longer than shutdown_grace.
    stop_grace_period: 30s
    healthcheck:
      # The image has no curl.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/9127 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && grep -q '^HTTP/1.. 200' <&3
      interval: 2s
      retries: 30
    depends_on:
      postgres: {condition: service_healthy}

  # Each holds 10 connections: 12 are already more than PostgreSQL would take directly.
  worker:
    build: {context: ., target: herd, args: *images}
    environment:
      DATABASE_URL: postgres://app:demo@pgsluice:6432/app
    deploy:
      replicas: 12
    restart: on-failure
    depends_on:
      pgsluice: {condition: service_healthy}

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes:
      - ./config/prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    depends_on:
      pgsluice: {condition: service_healthy}
