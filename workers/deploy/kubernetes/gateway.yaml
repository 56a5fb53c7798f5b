# Build producer/Dockerfile, push it, and name it in `image`. It has no TLS: put an Ingress in front.
# First: kubectl create secret generic dfastllm-gateway --from-literal=api-keys=sk-$(openssl rand -hex 16)
# Put commas between several keys. With none, the gateway refuses to start.
apiVersion: v1
kind: Service
metadata:
  name: dfastllm-gateway
spec:
  selector: {app: dfastllm-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dfastllm-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: dfastllm-gateway}
  template:
    metadata:
      labels: {app: dfastllm-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 30  # the pause below, --drain-seconds, and time to abort the rest
      enableServiceLinks: false  # or the Service above sets DFASTLLM_GATEWAY_PORT to a URL
      securityContext: {runAsNonRoot: true}
      containers:
        - name: gateway
          image: dfastllm-producer:0.3.0
          args: [gateway, --host, 0.0.0.0, --port, "8000"]
          env:
            - {name: DFASTLLM_REDIS_URL, value: "redis://redis:6379"}
            - {name: DFASTLLM_MAX_STORAGE_BYTES, value: "536870912"}  # for each key: a quarter of Redis
            - name: DFASTLLM_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: dfastllm-redis, key: password}
            - name: DFASTLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: dfastllm-gateway, key: api-keys}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop:  # the Service sends new calls for a moment after the pod begins to end
              exec:
                command: [sleep, "5"]
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi, ephemeral-storage: 1Gi}  # copies of batches' inputs
