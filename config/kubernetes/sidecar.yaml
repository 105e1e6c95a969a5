# An app with a pooler in each of its pods, for Kubernetes 1.29 or later. Set the images and the database's host, then:
#   kubectl create secret generic pgsluice --from-literal=app-password=...
#   kubectl apply -f sidecar.yaml

apiVersion: v1
kind: ConfigMap
metadata:
  name: pgsluice-sidecar
data:
  pgsluice.yaml: |
    databases:
      app: {host: postgres, port: 5432}
    users:
      app: {password_file: /etc/pgsluice-secrets/app-password}
    pool: {size: 5}
    fleet:
      max_connections: 80                  # for all pods together: at least three for each
    shutdown_delay: 0s                     # it is stopped only once the app has gone
    shutdown_grace: 5s
    log: {format: json}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 4
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      terminationGracePeriodSeconds: 35    # the app's time to stop, and then the pooler's
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: pgsluice
          # This makes it a sidecar: it starts before the app, and stops after it.
          restartPolicy: Always
          image: registry.example.com/pgsluice:0.1.0    # built from the Dockerfile
          args: [--config=/etc/pgsluice/pgsluice.yaml, "--listen=127.0.0.1:6432", "--http=0.0.0.0:9127"]
          ports:
            - {name: pgsluice-http, containerPort: 9127}
          startupProbe:
            httpGet: {path: /readyz, port: pgsluice-http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: pgsluice-http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/pgsluice, readOnly: true}
            - {name: secrets, mountPath: /etc/pgsluice-secrets, readOnly: true}
      containers:
        - name: app
          image: registry.example.com/app:1
          env:
            - {name: DATABASE_URL, value: "postgres://app@127.0.0.1:6432/app"}
            - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: pgsluice, key: app-password}}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: settings, configMap: {name: pgsluice-sidecar}}
        - {name: secrets, secret: {secretName: pgsluice}}
