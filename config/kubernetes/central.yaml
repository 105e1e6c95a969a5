# Three poolers that all apps share, at pgsluice:6432. Set the image and the database's host, then:
#   kubectl create secret generic pgsluice --from-literal=app-password=...
#   kubectl apply -f central.yaml

apiVersion: v1
kind: ConfigMap
metadata:
  name: pgsluice
data:
  pgsluice.yaml: |
    databases:
      app: {host: postgres, port: 5432}    # or hosts: [...], to follow a failover
    users:
      app: {password_file: /etc/pgsluice-secrets/app-password}
    fleet:
      max_connections: 80                  # for all replicas together, during a rollout too
      peers: ["pgsluice-peers:6432"]
    shutdown_delay: 10s                    # for the Service to stop sending new clients
    shutdown_grace: 25s
    log: {format: json}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgsluice
spec:
  replicas: 3
  # One at a time, each once its replacement has proved itself.
  minReadySeconds: 30
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: pgsluice}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pgsluice}
    spec:
      terminationGracePeriodSeconds: 40    # more than shutdown_delay and shutdown_grace together
      automountServiceAccountToken: false
      # Otherwise the Services below would fill the environment with PGSLUICE_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: pgsluice}
      containers:
        - name: pgsluice
          image: registry.example.com/pgsluice:0.1.0    # built from the Dockerfile
          args: [--config=/etc/pgsluice/pgsluice.yaml, "--listen=0.0.0.0:6432", "--http=0.0.0.0:9127"]
          ports:
            - {name: postgres, containerPort: 6432}
            - {name: http, containerPort: 9127}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient: a restart drops every client, and a busy pooler is not a dead one.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # No CPU limit: throttling would stall every client at once.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/pgsluice, readOnly: true}
            - {name: secrets, mountPath: /etc/pgsluice-secrets, readOnly: true}
      volumes:
        - {name: settings, configMap: {name: pgsluice}}
        - {name: secrets, secret: {secretName: pgsluice}}
---
apiVersion: v1
kind: Service
metadata:
  name: pgsluice
spec:
  selector: {app.kubernetes.io/name: pgsluice}
  ports:
    - {name: postgres, port: 6432, targetPort: postgres}
---
# Resolves to each pod, for fleet.peers and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: pgsluice-peers
spec:
  clusterIP: None
  # A pod that is no longer ready still has clients, and during shutdown_delay their cancels can find it.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: pgsluice}
  ports:
    - {name: postgres, port: 6432, targetPort: postgres}
    - {name: http, port: 9127, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgsluice
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: pgsluice}
