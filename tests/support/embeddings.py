"""Ready embeddings as chat content."""

import base64
import io

import torch


def packed(tensor):
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def ready(embeddings, grid=(1, 4, 4), kind="image"):
    fields = {f"{kind}_embeds": packed(embeddings), f"{kind}_grid_thw": packed(torch.tensor(grid))}
    return {"type": f"{kind}_embeds", f"{kind}_embeds": fields}


def prompt_embeds(tensor):
    return {"type": "prompt_embeds", "data": packed(tensor)}
