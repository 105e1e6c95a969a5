# Three poolers behind HAProxy, over a primary and a synchronous standby. `scenes/run` starts and removes it.

x-images: &images
  RUST_IMAGE: ${RUST_IMAGE:-rust:1.91-slim-bookworm}
  RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:bookworm-slim}

# Docker takes a killed container out of its DNS, which a real network would not do.
x-hosts: &hosts
  - primary:${SCENE_NETWORK:-172.28.64}.10
  - standby:${SCENE_NETWORK:-172.28.64}.11

x-postgres: &postgres
  image: ${POSTGRES_IMAGE:-postgres:18}
  user: postgres
  entrypoint: [bash, /start-postgres]
  volumes: [./start-postgres:/start-postgres:ro]
  tmpfs: [/tmp]
  # A real server has its own machine. Here it would get no more CPU than each of twenty poolers.
  cpu_shares: 20480
  extra_hosts: *hosts
  ports: ["127.0.0.1::5432"]
  healthcheck:
    test: [CMD, pg_isready, --host=127.0.0.1]
    interval: 2s
    retries: 60

services:
  primary:
    <<: *postgres
    command: [primary]
    networks:
      default: {ipv4_address: "${SCENE_NETWORK:-172.28.64}.10"}

  standby:
    <<: *postgres
    command: [standby]
    networks:
      default: {ipv4_address: "${SCENE_NETWORK:-172.28.64}.11"}
    depends_on:
      primary: {condition: service_healthy}

  pgsluice:
    build: {context: ../.., target: pgsluice, args: *images}
    environment:
      PGSLUICE_CONFIG: /pgsluice.yaml
      BALANCER: ${SCENE_NETWORK:-172.28.64}.20
    volumes: [./pgsluice.yaml:/pgsluice.yaml:ro]
    extra_hosts: *hosts
    ports: ["127.0.0.1::9127"]
    read_only: true
    cap_drop: [ALL]
    # Longer than shutdown_delay and shutdown_grace together.
    stop_grace_period: 35s
    deploy:
      replicas: 3
    depends_on:
      standby: {condition: service_healthy}

  haproxy:
    image: ${HAPROXY_IMAGE:-haproxy:3.2}
    volumes: [../../config/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports: ["127.0.0.1::6432"]
    networks:
      default: {ipv4_address: "${SCENE_NETWORK:-172.28.64}.20"}
    depends_on: [pgsluice]

  # It shares the primary's network, to drop its packets.
  firewall:
    build: {context: ., dockerfile: firewall.Dockerfile, args: *images}
    network_mode: service:primary
    cap_add: [NET_ADMIN]

networks:
  default:
    ipam:
      config:
        - subnet: ${SCENE_NETWORK:-172.28.64}.0/24
          gateway: ${SCENE_NETWORK:-172.28.64}.1
          ip_range: ${SCENE_NETWORK:-172.28.64}.128/25
