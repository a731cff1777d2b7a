"""What `transformers` computes: the reference wherever plain vLLM is wrong too."""

import pytest
import torch
from transformers import AutoModelForCausalLM


class Exact:
    def __init__(self, folder, added=None):
        """`added` is merged into the weights, as a LoRA would be."""
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        for name, weight in (added or {}).items():
            self._model.get_parameter(name).add_(weight)

    def logprobs(self, prompt, answer):
        """A row over the vocabulary for each token of the answer."""
        logits = self._model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
        return logits[0].log_softmax(-1)

    def assert_scores(self, prompt, answer, logprobs, tolerance=2e-3):
        exact = self.logprobs(prompt, answer)[range(len(answer)), answer]
        assert logprobs == pytest.approx(exact.tolist(), abs=tolerance)

    def assert_greedy(self, prompt, choice, tolerance=2e-3):
        """Takes a completion's choice that has `token_ids` and `logprobs`."""
        answer, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        self.assert_scores(prompt, answer, logprobs, tolerance)
        assert logprobs == pytest.approx(self.logprobs(prompt, answer).amax(-1).tolist(), abs=tolerance)
