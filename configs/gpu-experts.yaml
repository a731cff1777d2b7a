# DeepSeek-V3 on four nodes with 8 H200 each, with RDMA and DeepEP. It has not been run on GPUs.
# Prefill and decode are each one gang of 16 data-parallel ranks on two nodes, and every rank is a worker.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: deepseek-ai/DeepSeek-V3
      device: cuda
      engine: {max_model_len: 65536, data_parallel_size: 16, enable_expert_parallel: true}
      encoder: {replicas: 0}
      prefill:
        span_nodes: true
        engine: {all2all_backend: deepep_high_throughput}
      decode:
        span_nodes: true
        engine: {all2all_backend: deepep_low_latency, max_num_batched_tokens: 256}  # DeepEP's buffers grow with it
      proxy: {replicas: 4}
      transfer: {backend: mooncake, protocol: rdma, pool_size: 256GiB}
