# One node with 8 Ascend NPUs of 64 GB. The head keeps its state on a volume, which needs KubeRay 1.7 with the
# feature gate GCSFaultToleranceEmbeddedStorage.
image: ray-epd:npu

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-32B-Instruct
      device: npu
      engine: {max_model_len: 32768, block_size: 128}
      encoder: {replicas: 2, engine: {max_num_batched_tokens: 8192}}
      prefill: {replicas: 1, engine: {tensor_parallel_size: 2, max_num_batched_tokens: 8192}}
      decode: {replicas: 2, engine: {tensor_parallel_size: 2}}
      proxy: {replicas: 2}
      transfer: {backend: mooncake, protocol: ascend, pool_size: 32GiB}

workerGroups:
  - name: npu
    accelerator: ascend
    deviceResource: huawei.com/Ascend910  # as your device plugin names it
    replicas: 1
    devices: 8
    cpu: 96
    memory: 512Gi

head:
  faultTolerance: {backend: rocksdb, size: 4Gi}
cache: {claimName: models}
