"""Runs in every process of a GPU build of vLLM under test. Makes the choices for its CPU worker that a GPU's makes."""


def install():
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():  # an emulated device
        return
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker import cpu_worker, gpu_worker

    update = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    def gpu_runner(config, device):
        worker = gpu_worker.Worker.__new__(gpu_worker.Worker)
        worker.vllm_config, worker.device = config, device
        return worker._make_model_runner()

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
    cpu_worker.CPUModelRunner = gpu_runner
