"""Chooses which setting to suggest after a check has failed. Does no I/O."""

from collections.abc import Collection

from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.verify.plan import Check
from ray_epd.configs.schema import Config

# Each piece of advice completes the sentence "Try ...".
UNPROVEN = "again when that is mended, since no check could go through this worker"
WORKER = "again once `epd status` shows it ready or replaced; its log is on the Ray dashboard"
_WHOLE = (
    "the same weights, versions and `engine` settings on both workers, which the report lists, or "
    "`engine.enforce_eager: true`; nothing was handed over in this check"
)
_ENCODER = (
    "`encoder.engine` as in `engine`, or a larger `transfer.pool_size` if the encoder's log says that it has no room; "
    "with `encoder.replicas: 0`, the other workers encode for themselves"
)
_POOL = "`transfer.share_prefixes: false`"
_CACHE = "`engine.enable_prefix_caching: false`"
_WHOLE_ONLY = "`routing.split: never` serves without hand-offs"


def after(check: Check, failed: Collection[Check], config: Config, transport: str | None) -> str:
    """Returns the advice for a failed check, given all the checks that `failed`.

    If a check covers several features, and a simpler check of one of them failed too, it gets that simpler check's
    advice. `transport` is the transport that the fleet was seen to use, if any.
    """
    pin = check.pin
    if check.kind == "whole":
        return _WHOLE
    if check.kind == "pool":
        return _POOL
    failed_without_hand_off = {c.pin.encoder for c in failed if c.pin.encoder and not c.pin.prefill}
    if not pin.prefill or pin.encoder in failed_without_hand_off:
        return _ENCODER
    plain_hand_off_failed = any(c.pin == Pin(pin.decode, pin.prefill) for c in failed)
    if pin.prefix and not plain_hand_off_failed:
        return _CACHE
    return _hand_off(config, transport or config.transfer.backend)


def _hand_off(config: Config, transport: str) -> str:
    transfer = config.transfer
    if transfer.backend == "vllm":
        settings = ["`transfer.backend: auto` in place of the stock connector"]
    elif transport == "p2p":
        settings = ["`transfer.backend: mooncake`"]
        if transfer.mode != "get":
            settings.insert(0, "`transfer.mode: get`")
    else:
        settings = [f"`transfer.backend: {'p2p' if transport == 'mooncake' else 'p2p` or `mooncake'}`"]
        if transfer.protocol == "rdma":
            settings.append("`transfer.protocol: tcp`")
    if config.ranks("prefill") != config.ranks("decode"):
        settings.append("the same parallel sizes for prefill and decode")
    return f"{', or '.join(settings)}; {_WHOLE_ONLY}"
