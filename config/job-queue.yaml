# A web application and its job workers on one database.
# Web clients give up and retry. Workers never give up, and many crash on one refusal, so they wait instead.

databases:
  app: {host: 127.0.0.1, port: 5432}

users:
  app: {password: "${APP_PASSWORD}"}

classes:
  - name: jobs
    match: {application_name: "worker*"}   # add ?application_name=worker to the workers' DATABASE_URL
    on_overload: wait                      # is never shed, and waits out an open breaker
    max_wait: 1h
    weight: 0.5                            # while both wait, jobs get half the backend time that the web gets
    max_concurrency: 10                    # a worker that nests two connections takes two of these
