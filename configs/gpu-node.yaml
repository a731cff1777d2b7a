# One node with 8 GPUs of 80 GB. KV moves by NCCL. It has not been run on GPUs.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-32B-Instruct
      device: cuda
      engine: {max_model_len: 32768}
      encoder: {replicas: 4, device_fraction: 0.5}
      prefill: {replicas: 1, engine: {tensor_parallel_size: 2}}
      decode: {replicas: 2, engine: {tensor_parallel_size: 2}}
      proxy: {replicas: 2}
      transfer: {backend: p2p, pool_size: 32GiB}
