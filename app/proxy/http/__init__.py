"""The proxy's Serve deployment and what stands in front of vLLM's routes: CORS, the API key, and our own routes.

May import from proxy: verify, vllm_api, media, pipeline, admission, tenants, observe, routing.
"""
