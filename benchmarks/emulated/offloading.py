"""vLLM's own offloading to host memory, for plain replicas on emulated devices. Its copies only take their time."""

import time
from types import SimpleNamespace

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu import spec

from benchmarks.emulated import settings

_PCIE_BYTES_PER_S = 0.8 * 64e9  # of an H100, as `true_times.py` has it for our pool

spec.get_device_runtime = lambda: SimpleNamespace(capabilities=SimpleNamespace(async_init=False, shared_region=False))


class TimedOffloadingSpec(spec.CPUOffloadingSpec):
    def _uses_shared_region(self):
        return False

    def get_worker(self, kv_caches):
        return TimedCopies()


class TimedCopies(OffloadingWorker):
    def __init__(self):
        self._ends, self._free_at = {}, {"load": 0.0, "store": 0.0}

    def submit_store(self, job_id, device_ptrs, dst_spec):
        return self._submit("store", job_id, device_ptrs)

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        return self._submit("load", job_id, device_ptrs)

    def get_finished(self):
        done = [job for job, end in self._ends.items() if end <= time.monotonic()]
        return [TransferResult(job, success=bool(self._ends.pop(job))) for job in done]

    def wait(self, job_ids):
        time.sleep(max([0, *(self._ends.get(job, 0) - time.monotonic() for job in job_ids)]))

    def make_compute_wait(self, job_ids):
        """On a GPU the device would wait for these stores. That is left out, in the replicas' favour."""

    def _submit(self, direction, job, pointers):
        seconds = settings.current().slowdown * int(pointers.sizes.sum()) / _PCIE_BYTES_PER_S
        self._ends[job] = self._free_at[direction] = max(self._free_at[direction], time.monotonic()) + seconds
        return True
