"""The tokens of one request of a tenant: held against its quota while it runs, and counted when it ends."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import ceil

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.tenants.quota import Quota
from ray_epd.connectors import messages as m

_ANSWER_WEIGHT = 0.1  # of the latest answer, in the moving average of their lengths


@dataclass
class NamedTenant:
    name: str
    weight: float = 1.0
    quota: Quota | None = None
    typical_answer: float = 1024  # tokens; it starts high, since a first burst is admitted on this guess alone


@dataclass
class PromptUse:
    """What one prompt adds to its answer's `usage`."""

    prompt: int
    expected_output: int
    cached: int = 0
    media_items: int = 0
    outputs: dict[int, int] = field(default_factory=dict)  # tokens, for each of its `n` answers that has any


class Account:
    def __init__(self, tenant: NamedTenant, trace: Trace, has_room: Callable[[Quota], Awaitable[bool]]) -> None:
        self.tenant, self._trace, self._has_room = tenant, trace, has_room
        self.prompts: list[PromptUse] = []
        self.is_running = True
        self.is_throttled = False
        self._quota, self._charged = tenant.quota, 0

    async def may_start(self) -> bool:
        """Whether the quota has room. Once a request has started, its further prompts always may."""
        if self._quota and not self.prompts and not await self._has_room(self._quota):
            self.is_throttled = not self.prompts
        return not self.is_throttled

    def hold(self, prompt_tokens: int, answers: int, max_tokens: int | None) -> PromptUse:
        """Charges a prompt, and a guess at its answers. Call right after `may_start`, with no `await` in between."""
        typical = ceil(self.tenant.typical_answer)
        self.prompts.append(use := PromptUse(prompt_tokens, answers * min(max_tokens or typical, typical)))
        self.settle()
        return use

    def settle(self) -> None:
        """Corrects the charge to what is known now."""
        if not self._quota:
            return
        if self.is_running:
            output = max(self._trace.output_tokens, sum(use.expected_output for use in self.prompts))
            due = sum(use.prompt for use in self.prompts) + output
        else:
            due = (used := self.used()).prompt_tokens + used.output_tokens
        self._quota.spend(due - self._charged, _now())
        self._charged = due

    def end(self) -> None:
        """Gives back what was held and not used."""
        self.is_running, tenant = False, self.tenant
        if lengths := [tokens for use in self.prompts for tokens in use.outputs.values()]:
            tenant.typical_answer += _ANSWER_WEIGHT * (sum(lengths) / len(lengths) - tenant.typical_answer)
        self.settle()

    def used(self) -> m.TenantUse:
        """The `usage` that the client was told, or would have been.

        A client that has left is charged for the work until then, even if it was sent none of it. One that got an error
        is charged only for what it was sent.
        """
        trace = self._trace
        has_left = trace.abandoned and trace.sequences > 0
        prompts = [use for use in self.prompts if use.outputs or has_left]
        prompt, cached = sum(use.prompt for use in prompts), sum(use.cached for use in prompts)
        output = sum(sum(use.outputs.values()) for use in prompts)
        if has_left:
            cached, output = max(cached, min(prompt, trace.cached_tokens)), max(output, trace.output_tokens)
        return m.TenantUse(
            requests=1,
            throttled=int(self.is_throttled),
            prompt_tokens=prompt,
            cached_tokens=cached,
            output_tokens=output,
            media_items=sum(use.media_items for use in prompts),
            judged=int(trace.within_targets is not None),
            within=int(bool(trace.within_targets)),
        )

    def refusal(self) -> str:
        assert self._quota
        quota = f"its quota of {self._quota.per_minute} tokens a minute"
        return f"The tenant {self.tenant.name} has used {quota}. Try again in {self.retry_after()} s."

    def retry_after(self) -> int:
        return max(1, ceil(self._quota.seconds_until(1, _now()))) if self._quota and self.is_throttled else 1

    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's rate-limit headers. `reset` is the time until the quota is full again."""
        if not (quota := self._quota):
            return []
        minutes, seconds = divmod(ceil(quota.seconds_until(quota.per_minute, _now())), 60)
        values = {
            "limit": quota.per_minute,
            "remaining": 0 if self.is_throttled else max(0, int(quota.left(_now()))),
            "reset": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
        }
        return [(f"x-ratelimit-{name}-tokens".encode(), str(value).encode()) for name, value in values.items()]


def _now() -> float:
    return asyncio.get_running_loop().time()
