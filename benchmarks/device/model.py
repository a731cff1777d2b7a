"""Qwen3's layers and Qwen3-VL's vision tower in plain torch, with random weights, to be timed where there is no vLLM.

They multiply and read what vLLM's do. As there, the small operations between two matrix products are compiled into one
kernel, and a step of only streams is replayed as a graph. Attention is torch's, over a cache that is not paged.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import gelu, layer_norm, linear, rms_norm, scaled_dot_product_attention, silu

_fused = torch.compile(dynamic=True)


def _random(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)


def _rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


@_fused
def _add_and_norm(x, residual):
    residual = x + residual
    return rms_norm(residual, residual.shape[-1:]), residual


@_fused
def _norm_and_rotate(x, cos, sin):
    return _rotated(rms_norm(x, x.shape[-1:]), cos, sin)


@_fused
def _gated(x):
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


_rotate = _fused(_rotated)


class LanguageModel:
    """Each method returns a function that launches one step."""

    def __init__(self, config, device):
        self._device, self._width, inner = device, config["hidden_size"], config["intermediate_size"]
        self._heads, self._kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self._head_size = size = config["head_dim"]
        self._head = _random(device, config["vocab_size"], self._width)
        self.layers = [
            SimpleNamespace(
                qkv=_random(device, (self._heads + 2 * self._kv_heads) * size, self._width),
                out=_random(device, self._width, self._heads * size),
                up=_random(device, 2 * inner, self._width),
                down=_random(device, self._width, inner),
            )
            for _ in range(config["num_hidden_layers"])
        ]

    def streams(self, count, context):
        """All layers read the same cache. A layer's weights push it out of the device's own cache in between."""
        keys, values = _random(self._device, 2, count, self._kv_heads, context, self._head_size)

        def attend(queries):  # the heads that share a KV head are as many queries of it
            return scaled_dot_product_attention(queries.view(count, self._kv_heads, -1, self._head_size), keys, values)

        return as_graph(self._step(count, attend, sampled=count), self._device)

    def prompt(self, tokens, cached=0):
        """After cached tokens, each token attends to as many as the middle one would, which needs no mask."""
        attended = cached + tokens // 2 if cached else tokens
        keys, values = _random(self._device, 2, 1, attended, self._kv_heads, self._head_size).transpose(2, 3)

        def attend(queries):
            queries = queries[None].transpose(1, 2)
            attended = scaled_dot_product_attention(queries, keys, values, is_causal=not cached, enable_gqa=True)
            return attended.transpose(1, 2)

        return self._step(tokens, attend, sampled=1)

    def _step(self, tokens, attend, sampled):
        inputs, zeros = _random(self._device, tokens, self._width), _random(self._device, tokens, self._width).zero_()
        cos, sin = (_random(self._device, tokens, 1, self._head_size // 2) for _ in range(2))

        def step():
            x, residual = inputs, zeros
            for layer in self.layers:
                x, residual = _add_and_norm(x, residual)
                qkv = linear(x, layer.qkv).view(tokens, -1, self._head_size)
                rotated = _norm_and_rotate(qkv[:, : self._heads + self._kv_heads], cos, sin)
                x = linear(attend(rotated[:, : self._heads]).reshape(tokens, -1), layer.out)
                x, residual = _add_and_norm(x, residual)
                x = linear(_gated(linear(x, layer.up)), layer.down)
            return linear(x[:sampled], self._head).float().argmax(-1)

        return step


class VisionTower:
    def __init__(self, config, device):
        self._device, self._width, self._heads = device, config["hidden_size"], config["num_heads"]
        self._patches = config["spatial_merge_size"] ** 2  # in one embedding
        width, inner, merged = self._width, config["intermediate_size"], self._patches * self._width

        def dense(inputs, outputs):
            return _random(device, outputs, inputs), _random(device, outputs)

        self._pixels = dense(3 * config["temporal_patch_size"] * config["patch_size"] ** 2, width)
        self._mergers = [
            (dense(merged, merged), dense(merged, config["out_hidden_size"]))
            for _ in range(1 + len(config["deepstack_visual_indexes"]))
        ]
        self.layers = [
            SimpleNamespace(
                qkv=dense(width, 3 * width), out=dense(width, width), up=dense(width, inner), down=dense(inner, width)
            )
            for _ in range(config["depth"])
        ]

    def images(self, count, embeddings):
        """Returns a function that launches one batch. vLLM compiles nothing in a tower, but fuses the rotation."""
        patches, head_size, width = embeddings * self._patches, self._width // self._heads, (self._width,)
        pixels = _random(self._device, count, patches, self._pixels[0].shape[1])
        cos, sin = (_random(self._device, patches, 1, 1, head_size // 2) for _ in range(2))

        def step():
            x = linear(pixels, *self._pixels)
            for layer in self.layers:
                qkv = linear(layer_norm(x, width), *layer.qkv).view(count, patches, 3, self._heads, head_size)
                parts = *_rotate(qkv[:, :, :2], cos, sin).unbind(2), qkv[:, :, 2]
                attended = scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
                x = x + linear(attended.transpose(1, 2).reshape(x.shape), *layer.out)
                x = x + linear(gelu(linear(layer_norm(x, width), *layer.up), approximate="tanh"), *layer.down)
            merged = (layer_norm(x, width).view(count * embeddings, -1) for _ in self._mergers)
            return [linear(gelu(linear(y, *up)), *down) for y, (up, down) in zip(merged, self._mergers, strict=True)]

        return step


def as_graph(step, device):
    """Only CUDA's graphs are used."""
    if device.type != "cuda":
        return step
    step()  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda inputs=step: graph.replay()  # the graph does not keep its inputs allocated
