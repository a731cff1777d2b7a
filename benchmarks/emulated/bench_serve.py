"""`vllm bench serve`, whose console script fails with the CPU build. It sends a trace's prompts as text.

As token ids, they would hide their shared prefixes from the peer's router.
"""

from vllm.benchmarks import serve
from vllm.benchmarks.datasets import datasets
from vllm.utils.argparse_utils import FlexibleArgumentParser

_FIRST_WORD = 200  # the tokens before it are letters, in the tokenizer of `model_folder.py`


def _as_text(sample):
    def sample_text(*args, **options):
        requests = sample(*args, **options)
        for request in requests:
            request.prompt = " ".join(f"w{max(token, _FIRST_WORD)}" for token in request.prompt)
        return requests

    return sample_text


datasets.TimedTrace.sample = _as_text(datasets.TimedTrace.sample)
serve.add_cli_args(parser := FlexibleArgumentParser())
serve.main(parser.parse_args())
