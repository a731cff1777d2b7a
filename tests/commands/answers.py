"""Answers of /epd/status, for a scripted server."""


def targets(**fields):
    unknown = dict.fromkeys(("share_within", "why_missed", "first_token_ms", "predicted_first_token_ms"))
    return unknown | {"requests": 0, "partial": False} | fields


def status(**fields):
    fleet = {"workers": [worker()], "connectors": [], "prompt_from": {}, "replicas": {"decode": 1}, "bottleneck": None}
    fleet |= {"targets": targets(), "vllm": {"version": "0.36.0", "tested": True}, "versions": []}
    return fleet | {"state": "ready", "serving": True, "error": None, "events": [], "update": None} | fields


def worker(name="decode-0-1a2b", state="ready", **fields):
    place = {"id": name, "role": name.partition("-")[0], "state": state, "host": None, "devices": ["cpu"]}
    place |= {"sharing": None, "outdated": False}
    return place | {"busy": 0, "running": 0, "waiting": 0, "kv_blocks_held": 0, "kv_blocks_total": 8} | fields


def event(number, message, *, failure=False, worker=None):
    return {"id": number, "time": 1e9 + number, "kind": "start", "message": message} | {
        "worker": worker,
        "failure": failure,
    }


def update(number, state, step=None, error=None):
    return {"id": number, "state": state, "step": step, "error": error}
