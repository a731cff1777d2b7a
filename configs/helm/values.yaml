# One model on three workers with one GPU each. docs/kubernetes.md explains these values. No pod has been started.

image: ray-epd:cuda  # the Dockerfile's image, where you have pushed it
imagePullSecrets: []  # names of Secrets

# A Secret that you make. Each of its keys becomes an environment variable of every pod. It must have VLLM_API_KEY,
# EPD_ADMIN_KEY and EPD_READ_KEY, and may have HF_TOKEN and the keys of tenants.
secretName: epd

# The applications of a Serve config. The chart adds the options that keep their deployments in the proxy pods.
applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-8B-Instruct
      device: cuda
      engine: {max_model_len: 16384}
      proxy: {replicas: 2, max_replicas: 3}

# The pods that have devices. examples/ shows the other keys of a group.
workerGroups:
  - name: gpu
    accelerator: nvidia
    replicas: 3
    devices: 1
    cpu: 8
    memory: 64Gi

# The pods that answer HTTP. They run the proxies, the gateway and the control planes.
proxy:
  replicas: 2
  cpu: 4
  memory: 32Gi  # each proxy replica in the pod may use `limits.memory` and vLLM's cache of processed media
  drainSeconds: 300  # a connection cannot move to another pod, so this is how long a stream has to end

head:
  cpu: 4
  memory: 24Gi
  faultTolerance:
    backend: none  # or redis, or rocksdb

service:
  type: ClusterIP
  annotations: {}

# The volume for weights and compiled kernels, at /cache. Give `size` for a new ReadWriteMany claim, or `claimName` for
# one that exists. With neither, each pod downloads and compiles for itself.
cache: {}

# With `hostPath`, that folder of each node with devices is at /disk-cache, for the applications' `disk_cache.path`.
diskCache: {}

env: {}  # more environment variables for every pod

podSecurityContext:
  fsGroup: 1000  # lets the image's user write to the volumes
  fsGroupChangePolicy: OnRootMismatch

networkPolicy:
  enabled: true

monitoring:
  podMonitor: false  # this and `alerts` need the Prometheus operator
  alerts: false
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # the labels by which your Prometheus selects PodMonitors and PrometheusRules
