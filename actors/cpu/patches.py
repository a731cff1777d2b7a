"""Corrects vLLM's CPU code. `connectors/upstream/patches/cpu.py` says what each fault is.

Only a rank's process imports this module; see `patch_hook`. For each fault, tests/contracts/of_vllm_on_a_cpu.py shows
that vLLM still has it.
"""

from collections.abc import Callable
from functools import cache, wraps
from inspect import unwrap
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator, _CPUSHMDistributed
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ray_epd.connectors.upstream import vllm_version
from ray_epd.connectors.upstream.patches import cpu


@cache
def apply() -> None:
    cpu.ROTARY_EMBEDDING.wrap(RotaryEmbedding, _rotating_every_head)
    cpu.SHARED_MEMORY_FILES.wrap(_CPUSHMDistributed, _leaving_no_file)
    cpu.GATHER_TOKENS.replace(CpuCommunicator, _gather_tokens)
    cpu.SCATTER_TOKENS.replace(CpuCommunicator, _sum_and_scatter_tokens)
    cpu.LORA_BEFORE_THE_FIRST_STEP.wrap(punica_cpu.PunicaWrapperCPU, _with_no_lora_at_first)
    for module in (lora_ops, punica_cpu):  # the second has imported the kernels from the first
        cpu.LORA_EXPAND.wrap(module, _sparing_base_rows)
        cpu.LORA_EXPAND_SLICE.wrap(module, _sparing_base_rows)
    if vllm_version.HAS_V1_RUNNER:
        from vllm.v1.sample import rejection_sampler, sampler
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        cpu.PROMPT_LOGPROBS.wrap(CPUModelRunner, _with_each_prompts_lora)
        cpu.SEEDED_CHUNKS.wrap(CPUModelRunner, _saving_seeds_for_whole_prompts)
        cpu.DRAFT_PARAMETERS.replace(rejection_sampler, _expand_batch_to_tokens)
        cpu.STEPS_WITHOUT_DRAFTS.wrap(rejection_sampler.RejectionSampler, _only_for_steps_with_drafts)
        cpu.LOGPROB_RANKS.wrap(sampler, unwrap)  # takes `torch.compile` off this one comparison


def _rotating_every_head(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Uses torch's own operations for rotary embeddings of shape (tokens, heads, size), which MLA models pass.

    vLLM's kernel expects the shape (tokens, heads * size).
    """

    @wraps(kernel)
    def forward(rope: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None) -> Any:
        if query.dim() == 2 and (key is None or key.dim() == 2):
            return kernel(rope, positions, query, key)
        return rope.forward_native(positions, query, key)

    return forward


def _leaving_no_file(join: Callable[[Any], int]) -> Callable[[Any], int]:
    """Unlinks the files in /dev/shm through which a group's ranks share memory, once all ranks have mapped them.

    Until then, this rank's file is registered with Python's resource tracker, which unlinks it if the engine dies.
    """

    @wraps(join)
    def join_and_unlink(group: Any) -> int:
        name = f"/{group.group_name}_{group.communicator.rank}"
        resource_tracker.register(name, "shared_memory")
        handle = join(group)  # it ends with a barrier
        for file in Path("/dev/shm").iterdir():
            if file.name.startswith(group.group_name):  # on Arm, each rank has a second one
                file.unlink(missing_ok=True)
        resource_tracker.unregister(name, "shared_memory")
        return handle

    return join_and_unlink


def _gather_tokens(group: Any, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    """Joins the ranks' tensors, which have `sizes` rows. Gloo gathers only equal sizes, so it sums them among zeros."""
    if isinstance(input_, list):
        return [_gather_tokens(group, tensor, dim, sizes) for tensor in input_]
    own = input_.movedim(dim, 0)
    sizes = sizes or [len(own)] * group.world_size
    joined = own.new_zeros((sum(sizes), *own.shape[1:]))
    joined.split(sizes)[group.rank_in_group].copy_(own)
    return group.all_reduce(joined).movedim(0, dim)


def _sum_and_scatter_tokens(group: Any, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
    summed = group.all_reduce(input_.clone(memory_format=torch.contiguous_format))
    return summed.split(sizes or input_.shape[dim] // group.world_size, dim)[group.rank_in_group]


def _with_no_lora_at_first(initialize: Callable[..., None]) -> Callable[..., None]:
    """Makes the LoRA kernels do nothing until the first step has said which token has which adapter."""

    @wraps(initialize)
    def initialize_without_lora(kernels: Any, *args: Any, **named: Any) -> None:
        initialize(kernels, *args, **named)
        kernels.is_prefill = kernels.no_lora = True  # only the kernels for prompts look at `no_lora`

    return initialize_without_lora


def _sparing_base_rows(expand: Callable[..., None]) -> Callable[..., None]:
    """Keeps adapters from being applied to the base model's tokens.

    The index -1 marks such a token, but the LoRA kernels take it for the last adapter's slot. Layers, embeddings and
    logits all get an adapter's contribution through an `expand` kernel, so those tokens' rows are restored after that
    kernel.
    """

    @wraps(expand)
    def expand_other_rows(
        inputs: torch.Tensor, weights: torch.Tensor, output: torch.Tensor, slots: torch.Tensor, *args: Any, **named: Any
    ) -> None:
        is_base = slots < 0  # one index may stand for all rows
        if is_base.all():
            return
        rows = is_base.nonzero().flatten()
        before = output[rows]
        expand(inputs, weights, output, slots, *args, **named)
        output[rows] = before

    return expand_other_rows


def _with_each_prompts_lora(score: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Computes each prompt's logprobs separately, under that request's own LoRA index.

    vLLM's runner computes a prompt's logits while the LoRA indices are still those of the whole step, one for each
    request.
    """

    @wraps(score)
    def score_one_by_one(runner: Any, hidden_states: torch.Tensor, scheduled: dict[str, int]) -> dict[str, Any]:
        if not runner.lora_config:
            return score(runner, hidden_states, scheduled)
        batch = runner.input_batch
        scores: dict[str, Any] = {}
        for request in scheduled.keys() & runner.num_prompt_logprobs.keys():
            lora = (int(batch.request_lora_mapping[batch.req_id_to_index[request]]),)
            runner._set_active_loras(lora, lora, set(batch.lora_id_to_lora_request.values()))
            scores |= score(runner, hidden_states, {request: scheduled[request]})
        return scores

    return score_one_by_one


def _saving_seeds_for_whole_prompts(sample: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a seeded request's random generator from the sampler until the request's whole prompt is computed.

    After each chunk of an unfinished prompt, vLLM's runner samples a token, drops it, and rewinds the generator. A
    CPU's generator cannot be rewound.
    """

    @wraps(sample)
    def sample_tokens(runner: Any, *args: Any, **named: Any) -> Any:
        generators = runner.input_batch.generators  # by row; the sampler has the same dict
        unused = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return sample(runner, *args, **named)
        finally:
            generators.update(unused)

    return sample_tokens


def _expand_batch_to_tokens(
    x: torch.Tensor, cu_num_tokens: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeats each request's temperature, `top_k` or `top_p` for each of its draft tokens.

    vLLM's kernel writes them to a temporary tensor of integers, and leaves the result uninitialised.
    """
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)


def _only_for_steps_with_drafts(reject: Callable[..., Any]) -> Callable[..., Any]:
    """Sends steps that have no draft tokens to the plain sampler, which would have drawn their tokens anyway."""

    @wraps(reject)
    def forward(sampler: Any, drafts: Any, draft_probs: Any, logits: torch.Tensor, sampling: Any) -> Any:
        if any(drafts.num_draft_tokens):
            return reject(sampler, drafts, draft_probs, logits, sampling)
        return sampler.sampler(logits, sampling)

    return forward
