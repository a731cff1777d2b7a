"""The proxy's side of `epd verify`: `plan` chooses the checks, `run` runs and judges them, `report` writes them up.

May import from proxy: vllm_api, admission, observe, routing.
"""
