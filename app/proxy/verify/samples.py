"""Random content for the checks' requests.

It is new at each call, so that neither a cache nor a stale KV page can already hold the right result.
"""

import base64
import io
import random
import wave
from typing import Any

import numpy as np
from PIL import Image

_PEOPLE = ("Anna", "Boris", "Chen", "Dara", "Emil", "Farah", "Greta", "Hugo", "Ines", "Jonas", "Kira", "Luis")
_DEEDS = ("bought", "sold", "found", "lost", "painted", "counted", "carried", "borrowed", "repaired", "hid")
_LOOKS = ("red", "green", "blue", "old", "new", "heavy", "small", "wooden", "broken", "golden", "wet", "round")
_THINGS = ("boats", "lamps", "chairs", "clocks", "books", "bottles", "drums", "coats", "maps", "bells", "kites")
_PLACES = ("Paris", "Cairo", "Lima", "Oslo", "Delhi", "Tokyo", "Rome", "Dublin", "Boston", "Sydney", "Vienna")
_WORDS_IN_A_SENTENCE = 7
_IMAGE = (224, 224)


def text(words: int) -> str:
    """Returns at least `words` words, in plain sentences, since a model is far noisier on random tokens."""
    pick = random.choice
    return " ".join(
        f"{pick(_PEOPLE)} {pick(_DEEDS)} {random.randint(2, 99)} {pick(_LOOKS)} {pick(_THINGS)} in {pick(_PLACES)}."
        for _ in range(words // _WORDS_IN_A_SENTENCE + 1)
    )


def chat(modality: str) -> list[dict[str, Any]]:
    """Returns the messages of a chat about one new image, audio clip or video."""
    url = {"image": _image, "audio": _audio, "video": _video}[modality]()
    item = {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
    return [{"role": "user", "content": [item, {"type": "text", "text": "Describe this."}]}]


def _tiles(form: str) -> str:
    """Returns an image of 3 x 3 random colours, in the file format `form`, as base64."""
    colours, encoded = np.random.default_rng().integers(0, 256, (3, 3, 3), np.uint8), io.BytesIO()
    Image.fromarray(colours).resize(_IMAGE, Image.Resampling.NEAREST).save(encoded, form)
    return base64.b64encode(encoded.getvalue()).decode()


def _image() -> str:
    return f"data:image/png;base64,{_tiles('PNG')}"


def _video() -> str:
    return f"data:video/jpeg;base64,{','.join(_tiles('JPEG') for _ in range(4))}"


def _audio() -> str:
    """Returns one second of four random tones, as a data URL of 16-bit mono WAV."""
    rate, encoded = 16_000, io.BytesIO()
    pitch = np.repeat(np.random.default_rng().uniform(200, 2000, 4), rate // 4)
    with wave.open(encoded, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((9000 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)).astype("<i2").tobytes())
    return f"data:audio/wav;base64,{base64.b64encode(encoded.getvalue()).decode()}"
