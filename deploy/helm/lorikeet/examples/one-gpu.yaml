# Phi-3-mini on one GPU of 16 GB or more, Ampere or newer.
flags:
  model-id: microsoft/Phi-3-mini-4k-instruct
deployment:
  resources:
    limits: {nvidia.com/gpu: 1, memory: 24Gi}
    requests: {cpu: 4}
  # Without a spare GPU, the old pod must stop before the new one can start.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
