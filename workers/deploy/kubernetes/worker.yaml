# Build workers/Dockerfile, push it, and name it in `image`. The autoscaler sets the replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dfastllm-worker
spec:
  selector:
    matchLabels: {app: dfastllm-worker}
  template:
    metadata:
      labels: {app: dfastllm-worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      terminationGracePeriodSeconds: 30  # --drain-seconds, and time to hand back the rest
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: worker
          image: dfastllm-worker:0.3.0
          args: [worker, --metrics-port, "9400", --log-format, json]
          env:
            - {name: DFASTLLM_MODEL, value: GSAI-ML/LLaDA-8B-Instruct}
            - {name: DFASTLLM_DEVICE, value: cuda}  # so that it fails if it sees no GPU
            - {name: DFASTLLM_REDIS_URL, value: "redis://redis:6379"}
            - name: DFASTLLM_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: dfastllm-redis, key: password}
          ports:
            - {name: metrics, containerPort: 9400}
          livenessProbe:  # it passes while the model downloads and loads
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models  # a ReadWriteMany claim here saves each pod the download
          emptyDir: {}
