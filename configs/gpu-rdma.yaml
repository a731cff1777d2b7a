# Four nodes with 8 H100 each, and RDMA. It has not been run on GPUs.
# Each worker fits one node, so that it reads embeddings and prefixes straight from that node's pool.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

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
      transfer: {backend: mooncake, protocol: rdma, pool_size: 64GiB}
