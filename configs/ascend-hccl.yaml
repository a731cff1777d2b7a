# One node with 8 Ascend NPUs; KV moves by HCCL, with no Mooncake. It has not been run on NPUs.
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
      encoder: {replicas: 2, engine: {max_num_batched_tokens: 8192}}
      prefill: {replicas: 2, engine: {max_num_batched_tokens: 8192}}  # on an NPU, vLLM's default is 2,048
      decode: {replicas: 4}
      transfer: {backend: p2p, buffer_size: 1GiB, pool_size: 32GiB}
