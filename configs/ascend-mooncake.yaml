# One node with 8 Ascend NPUs; KV moves by Mooncake. Placement is tested; the model has not been run.
# Mooncake uses ports 15000-17000 and 20000 up, so start Ray with --min-worker-port=10002 --max-worker-port=14999.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-32B-Instruct
      device: npu
      engine: {max_model_len: 32768, block_size: 128}
      encoder: {replicas: 2}
      prefill: {replicas: 1, engine: {tensor_parallel_size: 2}}
      decode: {replicas: 1, engine: {tensor_parallel_size: 4}}
      transfer: {backend: mooncake, protocol: ascend, pool_size: 32GiB}
