"""Reads the planes of a layer from its cache tensors, in the forms that CPU, CUDA and Ascend use."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from ray_epd.connectors.layout.layout import Paging, Plane
from ray_epd.connectors.layout.planner import UnmappableError

Cache = torch.Tensor | Sequence[torch.Tensor]


@dataclass(frozen=True)
class Attention:
    """The facts about an attention layer that cannot be read from its cache tensors."""

    paging: Paging
    pages: int  # the number of pages in the cache
    heads: int  # KV heads on this rank
    share: int  # this rank's heads start at `share * heads`; ranks with the same share hold the same heads
    order: str = ""  # names the order of the elements within a head; empty for the usual order, token by token
    head_major: bool = False  # the engine's setting; used only if a tensor's shape fits both orders
    packed: bool = False  # a page's bytes do not follow the tensor's axes; see `cache_specs.py`


@dataclass(frozen=True)
class RecurrentState:
    """One tensor of a recurrent layer, for one page.

    Along `axis` it consists of sections with the lengths `parts`, such as a convolution's Q, K and V. Tensor
    parallelism splits each section on its own, so each becomes a plane, whose "heads" are its indexes along `axis`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int
    parts: tuple[int, ...]


def attention_planes(name: str, cache: Cache, layer: Attention) -> list[Plane]:
    """Returns a plane for each tensor in `cache`.

    `cache` is one tensor of shape (blocks, heads, tokens, content). On Ascend it has a tensor for each part, such as K
    and V.
    """
    tensors = [cache] if isinstance(cache, torch.Tensor) else [_heads_first(p, layer) for p in cache if p.numel()]
    return [_attention_plane(f"{name}/{index}", tensor, layer) for index, tensor in enumerate(tensors)]


def _heads_first(part: torch.Tensor, layer: Attention) -> torch.Tensor:
    """Views one of Ascend's parts as (blocks, heads, tokens, content).

    A part's axes are in memory order, with either heads or tokens first. The parts of one layer may differ in that.
    """
    blocks, second = part.shape[:2]
    tokens = layer.paging.block_size * layer.pages // blocks  # in each of the kernel's blocks
    head_major = second == layer.heads and (second != tokens or layer.head_major)
    return part.flatten(3) if head_major else part.flatten(3).transpose(1, 2)


def _attention_plane(name: str, tensor: torch.Tensor, layer: Attention) -> Plane:
    """Describes a (blocks, slots, tokens, content) view by its strides. A slot is a head, unless heads are packed.

    With 2 heads, one block of 16 tokens to a page, and 256 bytes of content, the two orders in memory give:

        head-major     head_stride 4096    row_bytes 4096    rows ()             a head's tokens lie back to back
        token-major    head_stride  256    row_bytes  256    rows ((16, 512),)   the other head lies between them

    A packed page counts as one head, whose bytes are in memory order. Its form names all that decides their places, so
    it moves only between ranks that would have written the same bytes.
    """
    if tensor.ndim != 4 or tensor.stride(3) != 1:
        raise UnmappableError(f"{name} has a cache of shape {tuple(tensor.shape)}: choose another attention backend")
    blocks, slots, tokens, content = tensor.shape
    block_stride, slot_stride, token_stride, element_bytes = (
        stride * tensor.element_size() for stride in tensor.stride()
    )
    kernel_blocks = blocks // layer.pages  # in one page
    form = f"{tensor.dtype} {layer.order}".strip() + (f" in blocks of {tokens}" if layer.order else "")
    heads, rows = slots, [(kernel_blocks, block_stride), (tokens, token_stride)]
    if layer.packed or slots != layer.heads:
        token_major = slots > 1 and tokens > 1 and slot_stride < token_stride
        major = "token" if token_major else "head"
        form = f"{form}, with {layer.heads} heads packed in {slots} slots of {tokens} tokens, {major}-major"
        heads = 1
        rows.insert(2 if token_major else 1, (slots, slot_stride))
    rows = [(count, stride) for count, stride in rows if count > 1]
    row_bytes = content * element_bytes
    while rows and rows[-1][1] == row_bytes:  # the innermost rows lie back to back, so they are one longer row
        count, _ = rows.pop()
        row_bytes *= count
    return Plane(
        name=name,
        form=form,
        paging=layer.paging,
        address=tensor.data_ptr(),
        page_stride=block_stride * kernel_blocks,
        first_head=layer.share * heads,
        heads=heads,
        head_stride=slot_stride,
        row_bytes=row_bytes,
        rows=tuple(rows),
    )


def state_planes(
    name: str, cache: Cache, states: Sequence[RecurrentState], paging: Paging, share: int, alignment: int = 1
) -> list[Plane]:
    """Returns a plane for each part of each state.

    `cache` is one tensor of bytes, each page of which has the states one after another, padded to `alignment`. On
    Ascend it is one tensor for each state. `share` is as in `Attention`.
    """
    planes = []
    offset = 0
    for index, state in enumerate(states):
        tensor = cache if isinstance(cache, torch.Tensor) else cache[index]
        address = tensor.data_ptr() + (offset if tensor is cache else 0)
        state_bytes = prod(state.shape) * state.dtype.itemsize
        offset += -(-state_bytes // alignment) * alignment  # rounded up
        head_bytes = prod(state.shape[state.axis + 1 :]) * state.dtype.itemsize
        for part, heads in enumerate(state.parts):
            planes.append(
                Plane(
                    name=f"{name}/{index}.{part}",
                    form=f"{state.dtype} split along axis {state.axis}",
                    paging=paging,
                    address=address + sum(state.parts[:part]) * head_bytes,
                    page_stride=tensor.stride(0) * tensor.element_size(),
                    first_head=share * heads,
                    heads=heads,
                    head_stride=head_bytes,
                    row_bytes=head_bytes,
                    rows=((prod(state.shape[: state.axis]), state.shape[state.axis] * head_bytes),),
                )
            )
    return planes
