databases:
  app: {hosts: [primary, standby]}

users:
  app: {password: demo}

pool:
  min: 2

fleet:
  max_connections: 80
  peers: ["pgsluice:6432"]

proxy_protocol:
  trusted: ["${BALANCER}/32"]

admin:
  readonly_users: [app]

shutdown_delay: 4s
