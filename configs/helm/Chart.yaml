apiVersion: v2
name: ray-epd
description: Multimodal LLMs on vLLM's encoder, prefill and decode workers, as a RayService of KubeRay 1.6.2 or newer
type: application
version: 0.1.0
