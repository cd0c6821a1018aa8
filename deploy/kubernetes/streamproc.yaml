# Three workers for two shards: the third is a standby. Set the image and the ConfigMap, then:
#
#   kubectl create secret generic streamproc-kafka --from-file=username --from-file=password
#   kubectl apply -f deploy/kubernetes
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamproc
data:
  streamproc.toml: |
    name = "points"
    shards = 2

    [kafka]
    "bootstrap.servers" = "kafka:9093"
    "security.protocol" = "SASL_SSL"
    "sasl.mechanism" = "SCRAM-SHA-512"

    [points]
    dim = 2

    [web]
    host = "0.0.0.0"  # the kubelet and Prometheus connect to the pod's address
    # The live page shows real points, so it is off. To turn it on, set page = true and supply
    # STREAMPROC_WEB_TOKEN from a Secret.
    page = false

    [log]
    format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamproc
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: streamproc
  template:
    metadata:
      labels:
        app.kubernetes.io/name: streamproc
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "6066"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90  # the last checkpoint may wait a minute for Kafka
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: streamproc
      containers:
        - name: worker
          image: streamproc:0.1.0
          env:
            - name: STREAMPROC_CONFIG
              value: /etc/streamproc/streamproc.toml
            - name: STREAMPROC_KAFKA_SASL_USERNAME
              valueFrom:
                secretKeyRef: {name: streamproc-kafka, key: username}
            - name: STREAMPROC_KAFKA_SASL_PASSWORD
              valueFrom:
                secretKeyRef: {name: streamproc-kafka, key: password}
          ports:
            - name: http
              containerPort: 6066
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: settings, mountPath: /etc/streamproc, readOnly: true}
            - {name: kernels, mountPath: /var/cache/streamproc}
            - {name: index, mountPath: /var/lib/streamproc}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # In table mode, use a StatefulSet with a persistent volume for the index: see docs/how-to/run-in-production.md.
        - {name: index, emptyDir: {}}
        - name: settings
          configMap: {name: streamproc}
        - name: kernels
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamproc
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: streamproc
