"""Random adapters and draft models for the tiny Llama of `checkpoints`. Each is written to the given folder."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import checkpoint

RANK = 8
LAYERS = [
    f"model.layers.{n}.{name}" for n in range(4) for name in ("self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj")
]
EMBEDDINGS, LOGITS = "model.embed_tokens", "lm_head"
FEW = [700, 701, 702]  # among so few tokens, n-grams repeat and random drafts are often right


def _write(folder, name, weights, config):
    folder.mkdir()
    save_file({key: weight.contiguous() for key, weight in weights.items()}, folder / f"{name}model.safetensors")
    (folder / f"{name}config.json").write_text(json.dumps(config))


def _llama():
    folder = checkpoint("llama")
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def lora(folder, modules, seed):
    """Returns what the adapter adds to each of the model's weights."""
    base, random, weights, added = _llama()[0], torch.Generator().manual_seed(seed), {}, {}
    for module in modules:
        rows, columns = base[f"{module}.weight"].shape
        left, right = (torch.randn(shape, generator=random) / 6 for shape in ((rows, RANK), (RANK, columns)))
        added[f"{module}.weight"] = left @ right
        if module == EMBEDDINGS:
            parts = {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
        else:
            parts = {"lora_A.weight": right, "lora_B.weight": left}
        weights |= {f"base_model.model.{module}.{part}": weight for part, weight in parts.items()}
    targets = sorted({module.rpartition(".")[2] for module in modules})
    _write(folder, "adapter_", weights, {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets})
    return added


def speculative_config(method, folder):
    config = {"method": method, "num_speculative_tokens": 3}
    if method.startswith("ngram"):
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    if method == "draft_model":
        return config | {"model": str(checkpoint("llama"))}
    torch.manual_seed(0)
    _write(folder, "", *{"eagle": _eagle, "eagle3": _eagle3, "medusa": _medusa}[method](*_llama()))
    return config | {"model": str(folder)}


def _first_layer(base):
    return {name.removeprefix("model."): weight for name, weight in base.items() if name.startswith("model.layers.0.")}


def _eagle(base, config):
    weights = _first_layer(base) | {"fc.weight": torch.randn(128, 256) / 16}
    del weights["layers.0.input_layernorm.weight"]
    return weights, config | {"num_hidden_layers": 1}


def _eagle3(base, config):
    """It drafts only the FEW tokens."""
    weights = _first_layer(base) | {"fc.weight": torch.randn(128, 384) / 16}
    weights |= {"lm_head.weight": base["lm_head.weight"][FEW], "d2t": torch.tensor(FEW) - torch.arange(len(FEW))}
    for name in "qkv":  # they take a token's embedding beside the hidden state
        weights[key] = weights[key := f"layers.0.self_attn.{name}_proj.weight"].repeat(1, 2)
    weights |= {name: torch.ones(128) for name in ("norm.weight", "layers.0.hidden_norm.weight")}
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    return weights, config | {"num_hidden_layers": 1, "draft_vocab_size": len(FEW), "eagle_config": taps}


def _medusa(base, config):
    weights = {f"blocks.{head}.layers.0.weight": torch.randn(128, 128) / 16 for head in range(3)}
    weights |= {f"lm_heads.{head}.weight": base["lm_head.weight"].clone() for head in range(3)}
    sizes = {"hidden_size": 128, "vocab_size": config["vocab_size"], "num_heads": 3, "num_hidden_layers": 1}
    return weights, sizes | {"model_type": "medusa", "architectures": ["MedusaModel"], "dtype": "float32"}
