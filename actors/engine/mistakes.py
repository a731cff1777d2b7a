"""Describes a mistake in a role's config, and works out from one of vLLM's errors which key is at fault."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from ray_epd.configs import vllm_args
from ray_epd.configs.plain_text import one_line
from ray_epd.configs.schema import Config, Role

# Where a mistake applies: on any machine, only on nodes with these files and this memory, or only on this kind of
# device.
Scope = Literal["anywhere", "node", "device"]

_OF_THE_DEVICE = ("dtype", "quantization", "quantization_config", "kv_cache_dtype", "attention_backend")
_OF_THE_NODE = ("chat_template", "tokenizer", "hf_config_path", "generation_config", "speculative_config")
# How vLLM, transformers and huggingface_hub report a model that does not exist.
_NO_SUCH_MODEL = re.compile(
    r"Invalid repository ID or local directory|not a valid model identifier|Repo id must|Repository Not Found"
    r"|Can't load the configuration of"
)


class Mistake(NamedTuple):
    key: str  # one of vLLM's arguments, or "" if the problem names its own subject
    problem: str
    scope: Scope = "anywhere"

    def line(self, config: Config, role: Role) -> str:
        """The line for the user: the key's path in the config, and then the problem."""
        return f"{place_of(self.key, config, role)}: {self.problem}" if self.key else self.problem


class Ledger:
    """Gathers the mistakes of one role, while vLLM is tried again and again with fewer of its arguments."""

    def __init__(self, config: Config, role: Role) -> None:
        self.remaining = config  # the config without the arguments that vLLM has refused
        self.mistakes: list[Mistake] = []
        self._config, self._role = config, role
        self._last_problem: str | None = None
        self._before_last: list[Mistake] = []

    def add(self, mistakes: Iterable[Mistake]) -> None:
        self.mistakes += [mistake for mistake in mistakes if mistake not in self.mistakes]

    def blame(self, error: Exception) -> bool:
        """Records the error, and removes the argument that it names from `remaining`.

        Returns whether an argument was removed, in which case the config is worth building again.
        """
        problem = wording(error)
        if problem == self._last_problem:  # the error is still there without the key that we blamed, so undo that blame
            self.mistakes, left = self._before_last, []
        else:
            left = _named_in(problem, self.remaining.engine_of(self._role) | self.remaining.api)
        self._last_problem, self._before_last = problem, list(self.mistakes)
        if _NO_SUCH_MODEL.search(problem) and (name := self._config.model) in problem:
            self.add([Mistake("model", _not_found(name), "node")])
            return False
        if (connector := self._config.transfer.connector.get("kv_connector")) and str(connector) in problem:
            self.add([Mistake("", f"transfer.connector: {problem}", "node")])
            return False
        # An error that names an already blamed key is a consequence of that mistake, and is not recorded again.
        follows = _named_in(problem, {mistake.key for mistake in self.mistakes} - {""})
        if not follows:
            self.add([self._mistake(left[0], problem) if left else Mistake("", problem, "device")])
        if left:
            self.remaining = _without(left[0], self.remaining, self._role)
        return bool(left)

    def _mistake(self, key: str, problem: str) -> Mistake:
        for prefix in (place_of(key, self._config, self._role), key):
            problem = problem.removeprefix(f"{prefix}: ")
        scope: Scope = "device" if key in _OF_THE_DEVICE else "node" if key in _OF_THE_NODE else "anywhere"
        return Mistake(key, problem, scope)


def place_of(key: str, config: Config, role: Role) -> str:
    if key == "model":
        return key
    if key in config.role(role).engine:
        return f"{role}.engine.{key}"
    return f"api.{key}" if key in config.api or not vllm_args.problem_with("api", key, None) else f"engine.{key}"


def wording(error: BaseException) -> str:
    """Returns an error's text on one line.

    For a pydantic error, that is its first problem only, without the dump of the input, which may hold an API key.
    """
    if callable(details := getattr(error, "errors", None)):
        first = details()[0]
        where = ".".join(map(str, first["loc"]))
        return one_line(f"{where}{': ' if where else ''}{first['msg'].removeprefix('Value error, ')}")
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    return one_line(text).removeprefix("Error: ") or type(error).__name__


def _named_in(problem: str, keys: Iterable[str]) -> list[str]:
    """The keys that a text mentions, as a field, a flag or in words, in the order of their first mention."""
    found = {key: re.search(rf"(?<![\w/]){key.replace('_', '[-_ ]')}(?![\w/-])", problem, re.I) for key in keys}
    return [key for _, key in sorted((match.start(), key) for key, match in found.items() if match)]


def _without(key: str, config: Config, role: Role) -> Config:
    """The config as if it did not set this argument for the role."""

    def less(arguments: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in arguments.items() if name != key}

    own = config.role(role).model_copy(update={"engine": less(config.role(role).engine)})
    return config.model_copy(update={"engine": less(config.engine), "api": less(config.api), role: own})


def _not_found(model: str) -> str:
    if Path(model).is_dir():
        return f"the folder '{model}' has no config.json that can be read"
    if model.startswith(("/", ".", "~")):
        return f"there is no folder '{model}'"
    return f"'{model}' is neither a folder nor a model that the hub gives us; check its spelling, and HF_TOKEN"
