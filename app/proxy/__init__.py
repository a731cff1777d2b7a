"""What runs in a proxy replica. A request passes through these packages in this order:

    http         the Serve deployment, the API key, and our own routes
    tenants      whose key it has, and that tenant's quota and usage
    admission    the config's `limits`: whether the request may start, and when
    vllm_api     vLLM's own OpenAI server, with our relay in place of its engine client
    media        images, video and audio: fetched, decoded and keyed
    pipeline     the attempts that carry it through encoder, prefill and decode
    routing      the choice of workers for each attempt

`observe` has traces, metrics and the status page, and `verify` has the checks of `epd verify`.

May import from app: nothing.
"""
