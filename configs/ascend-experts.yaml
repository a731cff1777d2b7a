# Four nodes with 8 Ascend NPUs of 64 GB each. It has not been run on NPUs.
# Prefill and decode are each one gang on two nodes: 8 data-parallel ranks of 2 NPUs. Prefill also encodes the images.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-235B-A22B-Instruct
      device: npu
      engine:
        max_model_len: 32768
        block_size: 128
        data_parallel_size: 8
        tensor_parallel_size: 2
        enable_expert_parallel: true
      encoder: {replicas: 0}
      prefill:
        span_nodes: true
        engine: {max_num_batched_tokens: 8192}  # on an NPU, vLLM's default is 2,048
      decode: {span_nodes: true}
      proxy: {replicas: 4}
      transfer: {backend: mooncake, protocol: ascend, pool_size: 64GiB}
