"""Which release of vLLM the contracts expect. It comes from outside, so that they also check how we recognise it."""

import os

RELEASE = tuple(map(int, os.environ["EXPECTED_VLLM"].split(".")[:2]))
FROM_0_35, FROM_0_36 = RELEASE >= (0, 35), RELEASE >= (0, 36)
