"""A vLLM plugin with which Pillow ends its process when it decodes `IMAGE`, as a decoder with a bug would."""

import io
import os
import signal

from PIL import Image, JpegImagePlugin

_MARK = b"crash"
Image.new("RGB", (64, 64)).save(_file := io.BytesIO(), "JPEG", comment=_MARK)
IMAGE = _file.getvalue()


def environment(folder):
    """Registers the plugin in `folder`, and returns the variables with which processes find it."""
    from tests.support.servers import ROOT

    (plugin := folder / "crashing_decoder-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: crashing-decoder\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[vllm.general_plugins]\ncrashing_decoder = {__name__}:install\n")
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def install():
    def load(image, decode=JpegImagePlugin.JpegImageFile.load):
        if image.info.get("comment") == _MARK:
            os.kill(os.getpid(), signal.SIGKILL)
        return decode(image)

    JpegImagePlugin.JpegImageFile.load = load
