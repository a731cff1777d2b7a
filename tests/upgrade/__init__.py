"""`make test-vllm`: tries ray-epd on any version of vLLM, and lists all that broke. CONTRIBUTING.md has the steps."""
