"""Makes a folder that vLLM can serve from one that has only `config.json`."""

import json
import shutil
import string
from pathlib import Path

import tokenizers
import transformers as tf

from ray_epd.app.planner.checkpoint import model_config
from ray_epd.configs.errors import DeploymentError

_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}{% for part in m.content %}"
    "{% if 'image' in part.type %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'video' in part.type %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }} {% endif %}{% endfor %}{% endif %}{% endfor %}"
)
_VISION_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_MOST_EMBEDDINGS = 16384  # of one image, as in Qwen's published processors


def complete(model, folder):
    """Returns `model` if it has a tokenizer or is on a hub, and else a copy in `folder` with a tokenizer of ours."""
    source = Path(model).expanduser()
    if not source.is_dir() or any(source.glob("tokenizer*")):
        return model
    whole, copy = model_config.read(model, {}).whole, Path(folder, "model")
    copy.mkdir(exist_ok=True)
    shutil.copyfile(source / "config.json", copy / "config.json")
    vision = whole.part("vision_config")
    if vision and not whole.get("vision_start_token_id"):
        raise DeploymentError(f"{model}: add the model's tokenizer and processor files; only Qwen-VL's are made here")
    tokenizer = _tokenizer(whole, _VISION_TOKENS if vision else {})
    (_processor(vision, tokenizer) if vision else tokenizer).save_pretrained(copy)
    return str(copy)


def write_config(config, folder):
    """Returns a new folder in `folder` that has only this `config.json`."""
    path = Path(folder, "config")
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    return str(path)


def _tokenizer(whole, special):
    """Token n is the word `w<n>`, so that any tokens survive decoding and encoding. Other text goes by letter."""
    letters = string.printable.strip()
    words = ["<unk>", "<end>", *letters, *(f"##{letter}" for letter in letters)]
    words += [f"w{number}" for number in range(len(words), whole.text.size("vocab_size"))]
    for name, word in special.items():
        words[whole.get(f"{name}_id")] = word
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({w: n for n, w in enumerate(words)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=special,
        chat_template=_TEMPLATE,
    )


def _processor(vision, tokenizer):
    patch = vision.size("patch_size")
    pixels = (patch * vision.size("spatial_merge_size")) ** 2  # of one embedding
    size = {"shortest_edge": 4 * pixels, "longest_edge": _MOST_EMBEDDINGS * pixels}
    # Qwen's own repeats each image as two frames. The pixels of four devices' requests would then not fit a small host.
    images = tf.Qwen2VLImageProcessor(patch_size=patch, temporal_patch_size=1, size=size)
    if vision.get("deepstack_visual_indexes") is None:
        return tf.Qwen2VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor(size=size), chat_template=_TEMPLATE)
    return tf.Qwen3VLProcessor(images, tokenizer, tf.Qwen3VLVideoProcessor(size=size), chat_template=_TEMPLATE)
