# Not built or run by our tests. DEVICE is cpu or cuda; for Ascend, see docs/install.md.
FROM python:3.11-slim-bookworm
ARG DEVICE=cuda

# vLLM compiles kernels as it starts, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/ray-epd
COPY requirements/${DEVICE}.txt requirements.txt
RUN pip install --no-cache-dir --no-deps --require-hashes -r requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && sed -i 's/host: 127.0.0.1/host: 0.0.0.0/' serve_config.yaml \
    && useradd --create-home ray

USER ray
EXPOSE 8000
CMD ["epd", "serve"]
