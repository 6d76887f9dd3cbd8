# Phi-3-mini with its whole context, on two GPUs of one node. One such request has 48 GiB of KV cache, so each
# GPU needs 48 GB. For two of 24 GB, take 49152 tokens.
flags:
  model-id: microsoft/Phi-3-mini-128k-instruct
  num-shard: 2
  max-total-tokens: 131072
  adapter-memory: 2GiB
deployment:
  resources:
    limits: {nvidia.com/gpu: 2, memory: 48Gi}
    requests: {cpu: 8}
  sharedMemory: 4Gi
  drain:
    timeoutSeconds: 300
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
