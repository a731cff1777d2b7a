# One node with 8 Ascend NPUs; KV moves by HCCL, with no Mooncake. Placement is tested; the model has not been run.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-8B-Instruct
      device: npu
      engine: {max_model_len: 32768, block_size: 128}
      encoder: {replicas: 2}
      prefill: {replicas: 2}
      decode: {replicas: 2, engine: {tensor_parallel_size: 2}}
      transfer: {backend: p2p, mode: put_async, buffer_size: 4GiB, pool_size: 32GiB}
