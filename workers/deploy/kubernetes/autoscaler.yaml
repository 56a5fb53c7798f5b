# Needs KEDA. Give `address` as KEDA's own namespace sees it, such as redis.default:6379.
#
# An entry is deleted when its request ends, so a stream's length is its waiting and running work.
# Leave out `consumerGroup`: the queue has none, and only the length can start a pool from zero.
# `streamLength` is the work for one replica: a batch for live traffic, and more for jobs.
# The list `unsent` has an item for each 1,000 rows that `dfastllm run` has yet to send.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: dfastllm-redis
spec:
  secretTargetRef:
    - {parameter: password, name: dfastllm-redis, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: dfastllm-worker
spec:
  scaleTargetRef:
    name: dfastllm-worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:0", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:1", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:2", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:3", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:4", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:5", streamLength: "32"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:6", streamLength: "2048"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:7", streamLength: "2048"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:8", streamLength: "2048"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis-streams
      metadata: {address: "redis.default:6379", stream: "dfastllm:{default}:requests:9", streamLength: "2048"}
      authenticationRef: {name: dfastllm-redis}
    - type: redis
      metadata: {address: "redis.default:6379", listName: "dfastllm:{default}:unsent", listLength: "2"}
      authenticationRef: {name: dfastllm-redis}
