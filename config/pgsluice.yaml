# yaml-language-server: $schema=pgsluice.schema.json
# pgsluice settings. Only `databases` is required; every other value shown is the default.
# Durations carry units (250ms, 15s, 1h). ${NAME} and ${NAME:-default} read the environment; $${ is a literal ${.
# docs/settings.md lists every key. Try a file with: pgsluice check --config pgsluice.yaml

listen: 127.0.0.1:6432            # or a list; a path is a folder for a Unix socket
threads: auto                     # an upper bound: threads are used only when they are needed
min_threads: 1                    # how many are in use however light the load
max_clients: auto                 # what the open-file limit allows

databases:                        # by the name that clients ask for
  app: {host: 127.0.0.1, port: 5432}
  # reports:
  #   url: postgres://reports:${REPORTS_PASSWORD}@db.internal/app   # its user may log in to this entry
  #   dbname: app                              # the name on the server, if it differs
  #   max_clients: 50
  #   pool: {size: 4}                          # any key of pool, admission, breaker or notify
  #   admission: {transactions: {rate: 20}}    # a bucket of its own, as well as the overall one
  # ha: {hosts: ["db1:5432", "db2:5432"]}      # whichever is the primary
  # replicas: {hosts: [db1, db2], target: standby, max_lag: 10s, dbname: app}
  # "*": {host: 127.0.0.1}                     # any other name

users:
  app: {password: "${APP_PASSWORD}"}           # or a SCRAM or md5 verifier from pg_authid
  # batch:
  #   password_file: /run/secrets/batch
  #   max_clients: 20
  #   admission: {transactions: {rate: 100, burst: 10}}
  #   pool: {size: 5, mode: session}

auth:
  method: scram-sha-256           # or md5, password, cert, peer, trust, reject; used when there is no hba_file
  # hba_file: pg_hba.conf         # relative paths start from this file's folder
  # ident_file: pg_ident.conf     # the maps that its rules name
  # userlist: userlist.txt
  # user: lookup                  # looks passwords up on the server

# tls: {cert: server.crt, key: server.key, ca: ca.crt, mode: require}   # from clients; off without a certificate

server_tls:
  mode: prefer                    # as libpq's sslmode

admin:
  users: []                       # who may use the console, the database `pgsluice`

pool:                             # one pool for each database and user
  mode: transaction               # or session, statement
  size: 20                        # hard cap on connections that carry clients' statements
  min: 0
  max_lifetime: 1h                # each backend draws its own, from the last fifth of this
  idle_timeout: 10m               # closes unused backends, down to `min`
  batch: true                     # sends several clients' quick pure reads to one backend at once
  merge: true                     # runs identical pure reads that are waiting only once
  statement_timeout: off          # cancels the statement
  transaction_timeout: off        # these three close the client's connection
  idle_in_transaction_timeout: off
  client_idle_timeout: off

admission:                        # token buckets; rates are per second, or `unlimited`
  transactions: {rate: unlimited, burst: auto}      # an automatic burst is a tenth of the rate
  logins: {rate: 2000, burst: 200, jitter: 250ms}   # jitter applies only once the bucket is empty
  connects: {rate: 50, burst: 5}                    # new backend connections, for each server
  queue: {max_wait: 15s, max_length: 20000}         # for each bucket and each pool
  backoff: {base: 50ms, cap: 1s}                    # for connects and the breaker's probes
  retry_budget: 0.1                                 # retries ÷ first tries, and always two a second
  adaptive: true                                    # fair shares, bulkheads, shedding and the adaptive limit
  server_budget: auto                               # connections to one server; auto stays below max_connections

classes: []                       # a request takes the class that its hint names, or else the first that matches
# classes:
#   - name: reports               # for the hint /* pgsluice: class=reports */, errors and metrics
#     match: {user: app, database: app, application_name: "report*", statement: "FROM orders"}   # any of these keys
#     weight: 1                   # its share of backend time; requests in no class have 1
#     rate: unlimited
#     burst: auto
#     max_concurrency: 4          # example; no cap unless set
#     max_wait: 15s               # admission.queue.max_wait unless set, or 1h with on_overload: wait
#     sqlstate: "55000"           # of its refusals
#     on_overload: auto           # or wait, refuse
#     report_only: false          # only count and log what rate and max_concurrency would hold

breaker:                          # one for each server
  enabled: true
  trip_after: 5s                  # how long the database must be down or slowed before clients are refused
  slow_call: auto                 # learned for each statement shape; or a duration that most statements must exceed
  answer_select_1: false          # answer `SELECT 1` during an outage, so that Django keeps its connections

cache:                            # holds nothing unless a hint or a rule asks: /* pgsluice: ttl=5s stale=30s */
  max_size: 64MB
  max_entry_size: 1MB
  max_ttl: 1h                     # caps any ttl and stale
  ttl_jitter: 0.3                 # a lifetime is drawn between ttl × (1 − jitter) and ttl
  refresh_ahead: true             # refreshes an entry that is in use before it expires
  # rules:
  #   - {match: "FROM products", ttl: 5s, stale: 30s}
  # warm:                         # filled at start, before /readyz says ready
  #   - {database: app, user: app, statement: "SELECT * FROM products", settings: {timezone: UTC}}

notify:
  jitter: 0s                      # delays each listener's notifications by up to this, at random

fleet:
  max_connections: off            # to each server, of all instances together

shutdown_grace: 25s

http:
  listen: off                     # such as 127.0.0.1:9127, for the status page, /metrics, /healthz and /readyz

log:
  format: text                    # or json
  level: info                     # error, warn, info or debug
