"""The corrections of vLLM's CPU code, which `actors/cpu/patches.py` applies in each rank of a CPU engine.

Every build of vLLM has the source of these targets, so they are also checked where there is a GPU or an NPU.
"""

from ray_epd.connectors.upstream.entries import Patch

ROTARY_EMBEDDING = Patch(
    target="vllm.model_executor.layers.rotary_embedding:RotaryEmbedding.forward_cpu",
    parameters="positions query key",
    why="The CPU's kernel rotates only the first head of an MLA model.",
    until="The kernel reads the heads' dimension, as the GPU's does.",
)
SHARED_MEMORY_FILES = Patch(
    target="vllm.distributed.device_communicators.cpu_communicator:_CPUSHMDistributed._init_cpu_shm",
    parameters="",
    why="A rank that is killed leaves its file in `/dev/shm`.",
    until="vLLM unlinks the files after the ranks have joined.",
)
_COMMUNICATOR = "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator"
_NO_COLLECTIVE = "The data-parallel ranks of an MoE model exchange their tokens with it, and a CPU does not have it."
GATHER_TOKENS = Patch(
    target=f"{_COMMUNICATOR}.all_gatherv",
    parameters="input_ dim sizes",
    why=_NO_COLLECTIVE,
    until="vLLM has it for a CPU.",
)
SCATTER_TOKENS = Patch(
    target=f"{_COMMUNICATOR}.reduce_scatterv",
    parameters="input_ dim sizes",
    why=_NO_COLLECTIVE,
    until="vLLM has it for a CPU.",
)
LORA_BEFORE_THE_FIRST_STEP = Patch(
    target="vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.__init__",
    parameters="max_num_batched_tokens max_batches device **kwargs",
    why="An encoder with LoRAs for its tower reads uninitialised indices as it encodes a dummy item, and dies.",
    until="vLLM says which token has which adapter before it encodes dummy items.",
)

_OLD, _DROPPED = "<0.35", "We drop vLLM 0.32."

LORA_EXPAND = Patch(
    target="vllm.lora.ops.torch_ops.lora_ops:bgmv_expand",
    parameters="inputs lora_b_weights output_tensor lora_indices_tensor add_inputs",
    versions=_OLD,
    why="A token of the base model gets the last adapter.",
    until=_DROPPED,
)
LORA_EXPAND_SLICE = Patch(
    target="vllm.lora.ops.torch_ops.lora_ops:bgmv_expand_slice",
    parameters="inputs lora_b_weights output_tensor lora_indices_tensor slice_offset slice_size add_inputs",
    versions=_OLD,
    why="A token of the base model gets the last adapter, in a layer that has several slices.",
    until=_DROPPED,
)
PROMPT_LOGPROBS = Patch(
    target="vllm.v1.worker.cpu_model_runner:CPUModelRunner._get_prompt_logprobs_dict",
    parameters="hidden_states num_scheduled_tokens",
    versions=_OLD,
    why="A prompt's logprobs get the adapters of the step's other requests, or the engine dies.",
    until=_DROPPED,
)
SEEDED_CHUNKS = Patch(
    target="vllm.v1.worker.cpu_model_runner:CPUModelRunner.sample_tokens",
    parameters="grammar_output",
    versions=_OLD,
    why="A `seed` on a chunked prompt kills the engine.",
    until=_DROPPED,
)
DRAFT_PARAMETERS = Patch(
    target="vllm.v1.sample.rejection_sampler:expand_batch_to_tokens",
    parameters="x cu_num_tokens num_tokens replace_from replace_to",
    versions=_OLD,
    why="Drafts are judged at an uninitialised temperature, and an uninitialised `top_k` kills the engine.",
    until=_DROPPED,
)
STEPS_WITHOUT_DRAFTS = Patch(
    target="vllm.v1.sample.rejection_sampler:RejectionSampler.forward",
    parameters="metadata draft_probs logits sampling_metadata",
    versions=_OLD,
    why="The rejection sampler also gets steps that have no drafts, and the CPU's `top_k` raises on zero rows.",
    until=_DROPPED,
)
LOGPROB_RANKS = Patch(
    target="vllm.v1.sample.sampler:batched_count_greater_than",
    parameters="x values",
    versions=_OLD,
    why="The first logprob, which each worker asks for as it starts, needs a C++ compiler and waits a minute for it.",
    until=_DROPPED,
)
