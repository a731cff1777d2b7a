"""Other weights and LoRAs for the tiny checkpoints, and what `transformers` answers with them."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

LLAMA_LAYERS = {f"model.layers.{layer}.self_attn.v_proj": (128, 64) for layer in range(4)}


def rewrite(folder, change):
    """Overwrites the checkpoint in place. `change` edits a dict of its tensors."""
    file = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    change(weights)
    save_file(weights, file, {"format": "pt"})


def write_lora(folder, seed, layers=LLAMA_LAYERS, alpha=8, change=lambda weights: None):
    """`layers` gives each one's widths, in and out. Returns what the adapter adds to their weights."""
    generator, weights, deltas = torch.Generator().manual_seed(seed), {}, {}
    for name, (inputs, outputs) in layers.items():
        a, b = torch.randn(8, inputs, generator=generator) / 8, torch.randn(outputs, 8, generator=generator) / 4
        weights |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        deltas[f"{name}.weight"] = b @ a * (alpha / 8)
    change(weights)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return deltas


def reference(folder, prompt, tokens, deltas=None):
    """The logprobs of a greedy answer."""
    model, sequence, logprobs = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), list(prompt), []
    with torch.no_grad():
        for name, delta in (deltas or {}).items():
            model.get_parameter(name).add_(delta)
        for _ in range(tokens):
            best = model(torch.tensor([sequence])).logits[0, -1].log_softmax(-1).max(-1)
            sequence.append(int(best.indices))
            logprobs.append(float(best.values))
    return logprobs
