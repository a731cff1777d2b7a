"""Starts a model, asks about an image, and shows where the time went: python ask.py [IMAGE]"""

import sys

from PIL import Image

from ray_epd.app import launch

image = sys.argv[1] if len(sys.argv) > 1 else Image.new("RGB", (256, 256), "red")
engine = {"max_model_len": 2048, "mm_processor_kwargs": {"do_image_splitting": False}}
routing = {"split": "always"}  # to show every stage; by default an idle decode worker computes the prompt itself

with launch("HuggingFaceTB/SmolVLM-256M-Instruct", engine=engine, routing=routing) as epd:
    answer = epd.chat("What colour is this?", image, max_tokens=16, temperature=0)
    print(answer.text)
    for stage in epd.trace(answer)["stages"]:
        print(f"{stage['name']} on {stage['worker']}: {stage['end_ms'] - stage['start_ms']:.0f} ms")

    for piece in epd.stream("Describe it.", image, max_tokens=24):
        print(piece.text, end="", flush=True)
    print()
