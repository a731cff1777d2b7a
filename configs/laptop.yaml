# A CPU with about 8 GB free: a separate worker encodes images, and one engine does prefill and decode.
http_options:
  host: 127.0.0.1  # set VLLM_API_KEY before you widen this
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      device: cpu
      engine:
        max_model_len: 2048
        kv_cache_memory_bytes: 512MiB
        mm_processor_kwargs: {do_image_splitting: false}
      prefill: {replicas: 0}
      transfer: {pool_size: 256MiB}
