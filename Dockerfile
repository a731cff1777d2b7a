# Not built or run by our tests. DEVICE is cpu or cuda; for Ascend, see docs/install.md.
ARG DEVICE=cuda
FROM python:3.11-slim-bookworm AS cpu

FROM cpu AS cuda
# FlashInfer and DeepGEMM compile with nvcc what they do not bring along.
COPY --from=nvidia/cuda:13.0.2-devel-ubuntu22.04 /usr/local/cuda-13.0 /usr/local/cuda
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where Kubernetes hosts mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
ARG DEVICE
# vLLM compiles kernels as it starts, Mooncake links against the libraries, and KubeRay's default probes may call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libcurl4 libibverbs1 libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/ray-epd
COPY requirements/${DEVICE}.txt requirements.txt
RUN pip install --no-cache-dir --no-deps --require-hashes -r requirements.txt
# What `vllm download-kernels` runs. Without them, each start compiles for minutes.
RUN if [ "$DEVICE" = cuda ]; then PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels; fi
COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && sed -i 's/host: 127.0.0.1/host: 0.0.0.0/' serve_config.yaml \
    && useradd --create-home ray

# HAProxy relays the tokens in place of Serve's HTTP proxy; docs/operating.md says why the others are set.
ENV RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_HAPROXY_BINARY_PATH=/usr/local/bin/epd-haproxy \
    RAY_SERVE_HAPROXY_RETRIES=60 \
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600 \
    RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S=2
# Paces bursts as Serve takes them in, and gets headers in Latin-1 past it.
ENV RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=ray_epd.app.serve_proxy.middleware
USER ray
EXPOSE 8000
# The config listens on all interfaces, so this starts only with `-e VLLM_API_KEY`, or as `epd serve --without-key`.
CMD ["epd", "serve"]
