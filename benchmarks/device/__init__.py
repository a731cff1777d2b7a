"""What can be measured on a GPU or NPU with only torch and NumPy. `make test-device` prints it.

copies.py    our saves, loads and hand-offs; also runs on a CPU
steps.py     the steps, towers and launches that the planner and the emulator estimate
sharing.py   an encoder and a language model on one device
model.py     the model that those two time
"""

from benchmarks.device import copies, sharing, steps
from tests.device.rig import real_devices


def run():
    figures = copies.run()
    for device in real_devices()[:1]:
        figures |= {"steps": steps.run(device), "sharing": sharing.run(device)}
    return figures
