# One node with 8 Ascend NPUs of 64 GB; KV moves by Mooncake. It has not been run on NPUs.
# Keep tensor_parallel_size equal for prefill and decode: Mooncake is refused otherwise, since pages are token-major.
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
      encoder: {replicas: 2, engine: {max_num_batched_tokens: 8192}}
      prefill:
        replicas: 1
        engine: {tensor_parallel_size: 2, max_num_batched_tokens: 8192}  # on an NPU, vLLM's default is 2,048
      decode: {replicas: 2, engine: {tensor_parallel_size: 2}}
      transfer: {backend: mooncake, protocol: ascend, pool_size: 32GiB}
