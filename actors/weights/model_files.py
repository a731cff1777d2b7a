"""Fingerprints a model's folder, so that weights are known by their content and not by their path.

A model on a hub has no folder of its own, so `read` finds nothing, and its commit stands for its weights.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ray_epd.configs.digests import digest
from ray_epd.configs.schema import ROLES, Config
from ray_epd.connectors.messages.fleet import ProxyFiles

_READ_WHOLE_BYTES = 1 << 30  # a larger checkpoint is *sampled*: only a small piece of each tensor is hashed
_SAMPLE_BYTES = 4096
_SAMPLES_OF_A_PICKLE = 1024  # how many evenly spaced samples are read from a format that does not list its tensors
_READERS = 16  # threads, since each sample is a round trip on a network file system

_PICKLED_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "training_args", "rng_state")
_CONFIG = ("config.json", "params.json", "*quant*config.json")
_TOKENIZER = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*", "merges.txt", "*.tiktoken")
_API_SETTINGS = (
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
)
_SAVED_BY = ("transformers_version", "_name_or_path")  # keys of config.json that change with every save


@dataclass(frozen=True)
class ModelFiles:
    """Digests of the model's files on one node. The first three are the same for every copy of a checkpoint."""

    weights: str = ""
    config: str = ""  # of the model's config and code, which the proxies read too
    tokenizer: str = ""
    written: str = ""  # of all those files' sizes and times of modification
    is_sampled: bool = False  # `weights` may then miss a change within a tensor, which only `written` shows
    # A digest of the chat template and similar files. A change to these alone replaces no worker, but a proxy may use
    # them only if they were saved for the workers' weights; see `misfit`.
    api_settings: str = ""

    @property
    def read_by_proxies(self) -> tuple[str, str, str]:
        return self.config, self.tokenizer, self.api_settings

    @property
    def for_proxies(self) -> ProxyFiles:
        return ProxyFiles(self.tokenizer, self.api_settings, self.weights, self.written)

    @property
    def content(self) -> tuple[str, str, str]:
        return self.weights, self.config, self.tokenizer


def read(config: Config) -> ModelFiles:
    """Fingerprints the model's files. Blocks for about a second, or for one small read per tensor if it samples."""
    # The stamp is taken first, so that a write during the read makes it stale.
    stamp, files = written(config), _weight_files(config)
    is_sampled = sum(path.stat().st_size for path in files) > _READ_WHOLE_BYTES
    with ThreadPoolExecutor(_READERS) as readers:
        contents = list(readers.map(_sampled if is_sampled else _whole, files))
    index = _meaning_of(_matching(files[0].parent, ["*.index.json"])) if files else ""  # it says which files are loaded
    weights = digest([path.name for path in files], contents, index) if files else ""
    model_config = _meaning_of(_config_files(config))
    return ModelFiles(weights, model_config, _tokenizer(config), stamp, is_sampled, _api_settings(config))


def with_commit(files: ModelFiles, config: Config, commit: str | None) -> ModelFiles:
    """Names a hub model's weights by its commit, unless they are loaded from elsewhere."""
    is_elsewhere = config.engine_of("decode").get("model_weights") or _has_tensorizer_source(config)
    return files if files.weights or is_elsewhere else replace(files, weights=commit or "")


def written(config: Config) -> str:
    """Returns only `ModelFiles.written`, which is cheap because no file is opened."""
    files = (*_weight_files(config), *_config_files(config), *_tokenizer_files(config))
    stamps = [(path.name, (found := path.stat()).st_size, found.st_mtime_ns) for path in files]
    return digest(stamps) if stamps else ""


def misfit(config: Config, of_workers: Sequence[ProxyFiles]) -> str | None:
    """Names the files that a proxy on this node would read and that do not match the workers' weights, if any.

    A changed template is accepted if the weights beside it are still the workers'. For a large checkpoint, the sampled
    hash cannot prove that, so its files must also have the modification times that some worker saw.
    """
    if _tokenizer(config) not in ("", of_workers[0].tokenizer):
        return "tokenizer"
    if _api_settings(config) == of_workers[0].api_settings:
        return None
    ours = read(config)
    may_differ = ours.is_sampled and ours.written not in [theirs.written for theirs in of_workers]
    if may_differ or ours.weights not in ("", of_workers[0].weights):
        return "chat template, generation config or processor config"
    return None


def _tokenizer(config: Config) -> str:
    return _meaning_of(_tokenizer_files(config))


def _api_settings(config: Config) -> str:
    return _meaning_of(_matching(Path(config.model), _API_SETTINGS))


def _weight_files(config: Config) -> list[Path]:
    """Lists the weight files that vLLM would load: safetensors if there are any, unless `load_format` wants pickles."""
    if _has_tensorizer_source(config):
        return []
    folder = Path(config.engine_of("decode").get("model_weights") or config.model)
    if folder.is_file():
        return [folder]
    files = _matching(folder, ["*.safetensors"])
    if not files or any(config.engine_of(role).get("load_format") in ("pt", "npcache") for role in ROLES):
        files += [path for path in _matching(folder, _PICKLED_WEIGHTS) if not path.name.startswith(_TRAINING_STATE)]
    return files


def _has_tensorizer_source(config: Config) -> bool:
    """Whether a role's loader is told to take the weights from a place of its own."""
    return any("tensorizer_" in str(config.engine_of(role).get("model_loader_extra_config")) for role in ROLES)


def _config_files(config: Config) -> list[Path]:
    engine = config.engine_of("decode")
    code = ["*.py"] if engine.get("trust_remote_code") else []
    return _matching(Path(engine.get("hf_config_path") or config.model), [*_CONFIG, *code])


def _tokenizer_files(config: Config) -> list[Path]:
    return _matching(Path(config.engine_of("decode").get("tokenizer") or config.model), _TOKENIZER)


def _matching(folder: Path, globs: Iterable[str]) -> list[Path]:
    found = {path for glob in globs for path in folder.glob(glob)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith("."))


def _meaning_of(files: list[Path]) -> str:
    return digest([(path.name, _meaning(path)) for path in files]) if files else ""


def _meaning(path: Path) -> object:
    """Returns a JSON file's values, so that saving it again changes no digest. For any other file, returns its hash."""
    with suppress(ValueError, AttributeError):
        if path.suffix == ".json":
            return {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _SAVED_BY}
    return _whole(path)


def _whole(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled(path: Path) -> str:
    """Hashes a file's size, its list of tensors, and a piece from the middle of each tensor."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # or the kernel would read ahead of each piece
        piece = partial(os.pread, file.fileno())
        header, starts = b"", list(range(0, size, size // _SAMPLES_OF_A_PICKLE + 1))
        if path.suffix == ".safetensors":
            with suppress(
                ValueError, KeyError, TypeError, AttributeError
            ):  # half written; vLLM will say so as it loads
                header = piece(min(int.from_bytes(piece(8, 0), "little"), 100 << 20), 8)
                spans = [
                    tensor["data_offsets"] for name, tensor in json.loads(header).items() if name != "__metadata__"
                ]
                starts = sorted(8 + len(header) + max(low, (low + high - _SAMPLE_BYTES) // 2) for low, high in spans)
        found = hashlib.sha256(b"%d %s" % (size, header))
        for start in starts:
            found.update(piece(_SAMPLE_BYTES, start))
    return found.hexdigest()
