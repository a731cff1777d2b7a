"""`epd verify` in the proxy, which plans the checks (`plan`), runs them (`run`) and judges them.

May import from app: vllm_api, admission, observe, routing.
"""
