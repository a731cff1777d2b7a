"""The faults that actors/cpu/patches.py corrects, each shown before and after, and how the patches reach a rank."""

import inspect
import os
from copy import deepcopy
from dataclasses import fields
from multiprocessing import resource_tracker
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator, _CPUSHMDistributed
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ray_epd.actors.cpu import patch_hook
from ray_epd.connectors.plugins import rank_plugin
from tests.contracts.releases import FROM_0_35

only_0_32 = pytest.mark.skipif(FROM_0_35, reason="only 0.32 has the V1 model runner")


@pytest.fixture(autouse=True)
def as_in_a_rank(built):
    current_platform.register_triton_kernel_overrides()
    resolve_obj_by_qualname(built.vllm.parallel_config.worker_cls)
    torch.manual_seed(0)


def test_a_rank_applies_the_patches_as_it_looks_up_its_worker_class(built):
    from vllm.v1.worker.cpu_worker import CPUWorker

    source = inspect.getsource(WorkerWrapperBase.init_worker)
    steps = ["register_triton_kernel_overrides()", "resolve_obj_by_qualname(", "worker_class(**"]
    assert sorted(steps, key=source.index) == steps
    rank_plugin.install(config := deepcopy(built.vllm))
    with patch("ray_epd.actors.cpu.patches.apply") as apply:
        worker_class = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    assert apply.called and issubclass(worker_class, CPUWorker) and hasattr(worker_class, "epd_add_lora")


def test_data_parallel_ranks_exchange_unequal_numbers_of_tokens():
    tokens, sizes = [torch.rand(1, 4), torch.rand(3, 4)], [1, 3]
    with pytest.raises(NotImplementedError):
        super(CpuCommunicator, object.__new__(CpuCommunicator)).all_gatherv(tokens[0], 0, sizes)
    assert "def all_gatherv" not in inspect.getsource(CpuCommunicator)
    ranks = [SimpleNamespace(rank_in_group=rank, all_reduce=lambda summand: summand) for rank in (0, 1)]
    joined = sum(CpuCommunicator.all_gatherv(rank, [own], 0, sizes)[0] for rank, own in zip(ranks, tokens, strict=True))
    assert torch.equal(joined, torch.cat(tokens))
    assert torch.equal(CpuCommunicator.reduce_scatterv(ranks[1], joined, 0, sizes), tokens[1])


def test_another_platforms_worker_gets_no_patches():
    config = SimpleNamespace(parallel_config=SimpleNamespace(worker_cls="emulated.Rank"))
    with patch.object(patch_hook, "current_platform", SimpleNamespace(is_cpu=lambda: False)):
        patch_hook.install(config)
    assert config.parallel_config.worker_cls == "emulated.Rank"


@pytest.mark.parametrize("is_neox", [True, False])
def test_rotary_embeddings_reach_every_head(built, is_neox):
    def mla():
        torch.manual_seed(0)
        return torch.arange(5), torch.randn(5, 4, 192)[..., 128:], torch.randn(5, 1, 576)[..., 512:]

    with set_current_vllm_config(built.vllm):
        rope = RotaryEmbedding(64, 64, 128, 1e4, is_neox, torch.float32)
    exact = rope.forward_native(*mla())
    torch.testing.assert_close(rope.forward_cpu(*mla()), exact)
    positions, query, key = mla()
    flat = rope.forward_cpu(positions, query.flatten(1), key.flatten(1))  # as other models pass them
    torch.testing.assert_close(flat, [part.flatten(1) for part in exact])
    assert not torch.allclose(RotaryEmbedding.forward_cpu.__wrapped__(rope, *mla())[0], exact[0], atol=0.1)


def test_ranks_unlink_the_files_that_init_cpu_shm_makes():
    def join(init_cpu_shm):
        group = SimpleNamespace(group_name=f"epd-test-{os.getpid()}-[0]-cpushm")
        group.communicator = SimpleNamespace(world_size=1, rank=0, device_group=None)
        with patch("torch.distributed.all_reduce"), patch("torch.distributed.barrier"):
            init_cpu_shm(group)
        return [file for file in Path("/dev/shm").iterdir() if file.name.startswith(group.group_name)]

    if not hasattr(torch.ops._C, "init_shm_manager"):
        pytest.skip("on this CPU, vLLM's ranks share no memory")
    with patch.object(resource_tracker, "register") as register, patch.object(resource_tracker, "unregister"):
        assert join(_CPUSHMDistributed._init_cpu_shm) == []
    (left,) = join(_CPUSHMDistributed._init_cpu_shm.__wrapped__)
    left.unlink()
    register.assert_called_once_with(f"/{left.name}", "shared_memory")


@pytest.mark.parametrize("is_prefill", [True, False])
@pytest.mark.parametrize("loras", [(0, 7, 0, 8, 8), (0, 0), (7, 8), (0,), (8,)])
def test_only_a_loras_own_tokens_get_it(loras, is_prefill):
    wrapper, count = PunicaWrapperCPU(16, 16, "cpu"), len(loras)
    wrapper.update_metadata(LoRAMapping(loras, loras, is_prefill=is_prefill), [7, 8], 2, 100)
    a, b, x, base = torch.randn(2, 1, 4, 8), torch.randn(2, 1, 6, 4), torch.randn(count, 8), torch.randn(count, 6)
    slots = [max(lora - 7, 0) for lora in loras]
    shrunk = torch.einsum("ti,tri->tr", x, a[slots, 0])
    exact = base + torch.einsum("tr,tor->to", shrunk, b[slots, 0]) * torch.tensor(loras).bool()[:, None]
    wrapper.add_lora_linear(layer := base.clone(), x, (a,), (b,), 1.0, (6,))
    wrapper.add_lora_embedding(embedding := base.clone(), shrunk, b)
    wrapper.add_lora_logits(logits := base.clone(), x, a, b, 1.0)
    torch.testing.assert_close([layer, embedding, logits], [exact] * 3)


def test_lora_kernels_do_nothing_before_the_first_step():
    x, a, b, base = torch.randn(3, 8), torch.randn(2, 1, 4, 8), torch.randn(2, 1, 6, 4), torch.randn(3, 6)
    PunicaWrapperCPU(16, 16, "cpu").add_lora_linear(layer := base.clone(), x, (a,), (b,), 1.0, (6,))
    assert torch.equal(layer, base)
    PunicaWrapperCPU.__init__.__wrapped__(unpatched := PunicaWrapperCPU.__new__(PunicaWrapperCPU), 16, 16, "cpu")
    assert not unpatched.no_lora


@only_0_32
def test_vllms_own_lora_kernel_takes_no_adapter_for_the_last():
    from vllm.lora.ops.torch_ops.lora_ops import bgmv_expand

    bgmv_expand.__wrapped__(torch.ones(1, 4), torch.ones(2, 6, 4), output := torch.zeros(1, 6), torch.tensor([-1]))
    assert output.all()


@only_0_32
def test_each_draft_gets_its_requests_temperature_top_k_and_top_p():
    from vllm.v1.sample import rejection_sampler

    temperature, top_k, top_p = torch.tensor([0.5, 9, 0, 2]), torch.tensor([3, 1, 8, 8]), torch.tensor([1, 1, 1, 0.01])
    sampling = SimpleNamespace(all_greedy=False, temperature=temperature, top_k=top_k.int(), top_p=top_p)
    logits, drafts_so_far = torch.randn(5, 8), torch.tensor([2, 2, 3, 5], dtype=torch.int32)
    limited = rejection_sampler.apply_sampling_constraints(logits.clone(), drafts_so_far, sampling)
    assert limited.isfinite().sum(-1).tolist() == [3, 3, 8, 1, 1]
    torch.testing.assert_close(limited.amax(-1), logits.amax(-1) / torch.tensor([0.5, 0.5, 1, 2, 2]))
    rejection_sampler._expand(unwritten := torch.zeros(5), temperature, drafts_so_far, 0, 1)
    assert not unwritten.any()


@only_0_32
def test_a_step_without_drafts_takes_top_k():
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.rejection_sampler import RejectionSampler
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

    given = {"temperature": torch.ones(2), "top_k": torch.ones(2).int(), "all_random": True, "no_penalties": True}
    given |= {"generators": {}, "logitsprocs": LogitsProcessors()}
    sampling = SamplingMetadata(**dict.fromkeys(field.name for field in fields(SamplingMetadata)) | given)
    sampler, logits = RejectionSampler(Sampler()), torch.randn(2, 64)
    step = SpecDecodeMetadata.make_dummy([[], []], "cpu"), None, logits, sampling
    assert sampler(*step).sampled_token_ids.flatten().tolist() == logits.argmax(-1).tolist()
    with pytest.raises(RuntimeError, match=r"numel\(\) == 0"):
        RejectionSampler.forward.__wrapped__(sampler, *step)


@only_0_32
def test_the_runner_rewinds_generators_and_scores_prompts_where_we_step_in():
    """Both need a loaded model, so this reads vLLM's source. tests/engines runs them."""
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    with pytest.raises(RuntimeError, match="offset"):
        torch.Generator().get_offset()
    bookkeeping = inspect.getsource(GPUModelRunner._bookkeeping_sync)
    assert "self.discard_request_mask.np" in bookkeeping and "gen.get_offset()" in bookkeeping
    assert "lora" not in inspect.getsource(GPUModelRunner._get_prompt_logprobs_dict)
    parameters = list(inspect.signature(GPUModelRunner._set_active_loras).parameters)
    assert parameters[1:4] == ["prompt_lora_mapping", "token_lora_mapping", "lora_requests"]


@only_0_32
def test_logprobs_need_no_compiler():
    from vllm.v1.sample.sampler import Sampler

    with patch("torch._inductor.compile_fx.compile_fx", side_effect=AssertionError):
        found = Sampler.gather_logprobs(torch.tensor([[-3.0, -1.0, -2.0]]), 0, torch.tensor([2]))
    assert found.selected_token_ranks.tolist() == [2]
