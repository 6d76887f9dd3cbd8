# A small model on two replicas, with each request steered to the one that has its adapter.
device: cpu
flags:
  model-id: HuggingFaceTB/SmolLM2-135M-Instruct
deployment:
  replicas: 2
  # The server sizes its threads and its caches from the limits.
  resources:
    limits: {cpu: 2, memory: 4Gi}
steering:
  enabled: true
