import gc
import time
from concurrent.futures import ThreadPoolExecutor

from ray_epd.configs.vllm_args import parse_file


def test_threads_can_parse_at_once_even_if_a_garbage_collection_switches_between_them(tmp_path):
    (path := tmp_path / "module.py").write_text("x = [[[[(1, 2), f(y)]]]]\n" * 300)

    def switch_threads(*_):
        time.sleep(1e-4)

    def parse_below(frames):
        return parse_below(frames - 1) if frames else parse_file(path)

    gc.callbacks.append(switch_threads)
    try:
        with ThreadPoolExecutor(4) as threads:
            modules = list(threads.map(parse_below, range(8)))
    finally:
        gc.callbacks.remove(switch_threads)
    assert [len(module.body) for module in modules] == [300] * 8
