"""Emulated accelerators: ray-epd and plain vLLM run unchanged, on devices that take their time and compute nothing.

    settings.py       which accelerator, how much slower, and the variables that tell each process so
    platform.py       the platform that vLLM loads as a plugin
    rank.py           vLLM's worker class: it follows each step's requests, and calls the connectors' hooks
    true_times.py     the seconds of a step or a copy, from the planner's roofline; only the emulator reads them
    device.py         the device's timeline, and the streams and events that torch would have for it
    links.py          Mooncake and RDMA, as waits
    model_folder.py   a tokenizer and a processor for a folder that has only `config.json`
    stacks.py         starts ray-epd, or plain replicas behind a router
    models.py         the configs of the models that are compared
    compare.py        sends both stacks the same load, through `bench_serve.py`
    host_time.py      what a step of streams costs each stack's engine on the host

docs/emulator.md says what is assumed.
"""
