# Three workers with one GPU each. It needs KubeRay 1.5.1 or newer, and has not run on Kubernetes.
# Push the Dockerfile's image, name it below, and make the key: kubectl create secret generic epd --from-literal=key=...
# KV moves by NCCL. For Mooncake over RDMA, give the GPU pods your RDMA device plugin's resource and the IPC_LOCK capability.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: epd
spec:
  serveConfigV2: |
    logging_config: {log_level: WARNING}
    applications:
      - name: epd
        import_path: ray_epd.app:build
        args:
          model: Qwen/Qwen3-VL-8B-Instruct
          device: cuda
          engine: {max_model_len: 16384}
          proxy: {max_replicas: 3}
          placement_timeout_s: 1800  # pods may still be pulling the image
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # or whoever reaches the dashboard can run code; KubeRay makes the token's Secret
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels: &pods {ray-epd/service: epd}
        spec:
          containers:
            - name: ray
              image: &image ray-epd:cuda
              env: &env
                - name: VLLM_API_KEY
                  valueFrom: {secretKeyRef: {name: epd, key: key}}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_HAPROXY_BINARY_PATH, value: "/usr/local/bin/epd-haproxy"}
                - {name: RAY_SERVE_HAPROXY_RETRIES, value: "60"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                - {name: RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S, value: "2"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 24Gi}
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          metadata:
            labels: *pods
          spec:
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
---
# Mooncake, NCCL and gloo take no token, so other pods must not reach them. Your network plugin has to enforce policies.
# A second service in the namespace needs its own value of `ray-epd/service`, above and below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: epd
spec:
  podSelector:
    matchLabels: &pods {ray-epd/service: epd}
  policyTypes: [Ingress]
  ingress:
    - from:  # the service's own pods, on every port
        - podSelector: {matchLabels: *pods}
    - ports:  # anyone, on the API, which the key guards
        - {port: 8000}
    - from:  # KubeRay's operator, on the dashboard, which the token guards
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
