# Start with `make serve`, or `serve run serve_config.yaml`. Every key is described in docs/configuration.md.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config: {log_level: WARNING}

applications:
  - name: epd
    import_path: ray_epd.app:build
    args:
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      device: auto
      engine:
        max_model_len: 2048
        mm_processor_kwargs: {do_image_splitting: false}  # SmolVLM: one tile an image, not up to 17
      encoder: {replicas: 1}
      prefill: {replicas: 1}
      decode: {replicas: 1}
