# Docker starts containers one after another. These wait for USR1, so that the poolers in them start at once.

services:
  pgsluice:
    entrypoint: [bash, -c, "trap 'exec pgsluice' USR1; sleep infinity & wait"]
    deploy:
      replicas: 20
