# Two models at one URL, for two tenants, on a node with 8 GPUs of 80 GB.
# The Secret also needs SEARCH_KEY and SUPPORT_KEY.
applications:
  - name: vlm
    route_prefix: /vlm
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-8B-Instruct
      device: cuda
      engine: {max_model_len: 16384}
      proxy: {replicas: 2}
      tenants: &tenants
        search: {keys: ["env:SEARCH_KEY"], weight: 2, tokens_per_minute: 1000000}
        support: {keys: ["env:SUPPORT_KEY"], tokens_per_minute: 200000}
  - name: ocr
    route_prefix: /ocr
    import_path: ray_epd.app:build
    args:
      model: Qwen/Qwen3-VL-32B-Instruct
      device: cuda
      engine: {max_model_len: 16384}
      prefill: {engine: {tensor_parallel_size: 2}}
      decode: {engine: {tensor_parallel_size: 2}}
      proxy: {replicas: 2}
      tenants: *tenants
  - name: gateway
    route_prefix: /
    import_path: ray_epd.app:gateway
    args: {applications: [vlm, ocr]}
    deployments:
      - {name: Gateway, num_replicas: 2}

workerGroups:
  - {name: gpu, accelerator: nvidia, replicas: 1, devices: 8, cpu: 64, memory: 512Gi}

proxy: {cpu: 8, memory: 48Gi}
