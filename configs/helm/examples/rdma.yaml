# A large model on four nodes with 8 H100 each and RDMA, with a disk cache and a head that may die.
applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-235B-A22B-Instruct
      device: cuda
      engine: {max_model_len: 65536}
      encoder: {replicas: 8}
      prefill:
        accelerator_type: H100
        engine: {tensor_parallel_size: 8, enable_expert_parallel: true}
      decode:
        replicas: 2
        accelerator_type: H100
        engine: {tensor_parallel_size: 8, enable_expert_parallel: true}
      proxy: {replicas: 4}
      transfer: {backend: mooncake, protocol: rdma, pool_size: 256GiB}
      disk_cache: {path: /disk-cache/epd, size: 2TiB}

workerGroups:
  - name: h100
    accelerator: nvidia
    acceleratorType: H100
    replicas: 4
    maxReplicas: 5  # Ray's autoscaler adds a pod for a worker that finds no room, as in a rollout
    devices: 8
    cpu: 96
    memory: 1Ti  # the pool counts too
    rdmaResource: rdma/rdma_shared_device_a
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}

podSecurityContext: {runAsUser: 0}  # only root gets the capability to lock memory for RDMA

proxy: {replicas: 4}
head:
  faultTolerance: {backend: redis, redisAddress: "redis:6379", redisPasswordSecret: redis}
cache: {size: 1Ti}
diskCache: {hostPath: /mnt/nvme}
monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: monitoring}}
