# docs/guides/kubernetes.md is the guide. Under `deployment` and `service`, LoRAX's values have the same names.

# cuda or cpu. It sets --device, the image's default tag and the default resources.
device: cuda

# The flags of `lorikeet serve`, without their dashes. A list repeats its flag, and null leaves it out.
flags: {}
#  model-id: microsoft/Phi-3-mini-4k-instruct
#  adapter-root: [s3://ml/adapters]
#  json-output: true

# Secrets that exist in the namespace. One without a name isn't used.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: api-key}
  adminKey: {name: "", key: admin-key}
  tenantKeys: {name: "", key: tenant-keys} # the content of the file for --tenant-keys

fullnameOverride: "" # by default RELEASE-lorikeet, or the release's name if that has "lorikeet" in it

deployment:
  replicas: 1
  updateStrategy: {}
  image:
    repository: lorikeet
    tag: "" # by default VERSION-DEVICE, as in 0.1.0-cuda
    pullPolicy: IfNotPresent
    pullSecrets: [] # names
  args: [] # more flags, as {name: --flag, value: text}; they come after `flags`
  env: []
  envFrom: []
  resources: {} # by default one GPU, or nothing on a CPU

  hostname: 0.0.0.0 # "::" in a cluster with IPv6
  ports: {http: 8000, grpc: 50051, metrics: 9000}

  # What is given here is laid over the chart's probes of /startup, /ready and /live.
  startupProbe: {}
  readinessProbe: {}
  livenessProbe: {}
  drain:
    delaySeconds: 5 # that a stopping pod still takes requests, while the cluster stops sending them
    timeoutSeconds: 90 # that running requests then get to finish

  cacheVolume: {} # the source of /data, as in {persistentVolumeClaim: {claimName: models}}; by default an emptyDir
  sharedMemory: 1Gi # /dev/shm, through which NCCL joins the shards
  volumes: []
  volumeMounts: []

  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  additionalLabels: {}
  additionalPodLabels: {}
  additionalAnnotations: {}
  additionalPodAnnotations: {}

service:
  name: "" # by default the chart's full name
  serviceType: ClusterIP
  port: 80
  additionalLabels: {}
  annotations: {}

grpcService: # named as the other, with -grpc
  enabled: true # false also closes the pods' port
  serviceType: ClusterIP
  port: 50051
  annotations: {}

serviceAccount:
  create: true
  name: "" # by default the chart's full name, or without `create` the namespace's default
  annotations: {} # such as the cloud role that may read the adapters

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs a server of custom metrics, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  metric: lorax_queue_length
  waitingPerReplica: 4
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600} # a replica takes minutes to come back

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs the Gateway API Inference Extension, and an endpoint picker that is started with this pool's name.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

# HAProxy behind the HTTP Service, which sends a request to the replica that has its adapter.
steering:
  enabled: false
  replicas: 2
  image:
    repository: docker.io/library/haproxy # in full, since CRI-O refuses short names
    tag: "3.0" # older ones work, but then only a single HAProxy keeps an adapter to one replica
    pullPolicy: IfNotPresent
  lightLoad: 16 # requests in flight, through one HAProxy, that go to their adapter's replica however busy it is
  balanceFactor: 150 # of the other requests, a replica gets at most this percentage of the mean
  bodyBytes: 2000000 # of a body that are searched for the adapter's name; as --payload-limit
  timeoutSeconds: 3600 # of silence, as before an answer that isn't streamed
  maxConnections: 2048 # of one HAProxy; each can take a little more than bodyBytes of its memory
  clusterDomain: cluster.local
  nameserver: "" # as ADDRESS:PORT; by default the pod's own
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
