"""What a model's fingerprint notices, what it ignores, and what it costs."""

import json
import os
import shutil

import pytest

from ray_epd.actors.control.spec import Weights
from ray_epd.actors.weights import model_files
from ray_epd.configs.schema import parse

TENSORS = {"norm": 512, "embed": 1 << 30, "head": 1 << 30}


def read(folder, **engine):
    return model_files.read(parse({"model": str(folder), "engine": engine}))


def write(path, sizes):
    """A sparse safetensors file of zeros. Returns where each tensor starts."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, size in sizes.items():
        header[name], end = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}, end + size
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in sizes}


def overwrite(path, offset, data, *, keep_time):
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write(folder / "model.safetensors", {"only": 100_000})
    (folder / "config.json").write_text('{"layers": 2, "transformers_version": "5.0"}')
    (folder / "tokenizer.json").write_text('{"a": 1}')
    return folder


@pytest.mark.parametrize("sizes", [{"only": 100_000}, TENSORS], ids=["read whole", "changed between the samples"])
def test_a_new_proxy_takes_a_new_template_only_for_the_weights_that_the_workers_have(folder, sizes):
    write(folder / "model.safetensors", sizes)
    config, on_this_node = parse({"model": str(folder)}), read(folder).for_proxies
    of_workers = [on_this_node._replace(written="as another node's copy was"), on_this_node]
    (template := folder / "chat_template.jinja").write_text("new")
    assert model_files.misfit(config, of_workers) is None
    overwrite(folder / "model.safetensors", 50_000, b"new", keep_time=False)
    assert "chat template" in model_files.misfit(config, of_workers)
    template.unlink()
    assert model_files.misfit(config, of_workers) is None  # it reads no weights
    (folder / "tokenizer.json").write_text('{"b": 1}')
    assert model_files.misfit(config, of_workers) == "tokenizer"


def test_a_model_on_a_hub_has_no_name():
    assert Weights.of(read("org/model")).name == ""


def test_a_copy_and_files_that_no_engine_reads_change_nothing(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "config.json").write_text('{\n  "transformers_version": "5.1",\n  "layers": 2\n}')
    for name in (
        "README.md",
        "trainer_state.json",
        "optimizer.pt",
        "pytorch_model.bin",
        "chat_template.jinja",
        "eval.py",
    ):
        (copy / name).write_text("{}")
    assert Weights.of(read(copy)).name == Weights.of(read(folder)).name != ""


@pytest.mark.parametrize(("name", "engine"), [("model.safetensors", {}), ("model.pt", {"load_format": "pt"})])
def test_one_byte_of_a_small_checkpoint_counts(folder, name, engine):
    (folder / "model.pt").write_bytes(bytes(100_000))
    before = read(folder, **engine)
    overwrite(folder / name, 77_777, b"x", keep_time=True)
    assert read(folder, **engine).weights != before.weights


@pytest.mark.parametrize(("name", "part"), [("config.json", "config"), ("tokenizer.json", "tokenizer")])
def test_the_config_and_the_tokenizer_count_apart_from_the_weights(folder, name, part):
    before = read(folder)
    (folder / name).write_text('{"other": 3}')
    after = read(folder)
    assert after.weights == before.weights and getattr(after, part) != getattr(before, part)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "preprocessor_config.json", "m.py"])
def test_new_weights_are_not_served_under_the_templates_and_code_of_the_old(folder, name):
    before = read(folder, trust_remote_code=True)
    (folder / name).write_text('{"other": 3}')
    assert read(folder, trust_remote_code=True).read_by_proxies != before.read_by_proxies


def test_a_changed_tensor_of_a_large_checkpoint_counts_however_small_it_is(folder):
    starts = write(file := folder / "model.safetensors", TENSORS)
    before = read(folder)
    overwrite(file, starts["norm"], b"x" * TENSORS["norm"], keep_time=True)
    assert before.is_sampled and read(folder).weights != before.weights


def test_a_write_between_the_samples_counts_on_a_node_that_has_read_the_files(folder):
    starts = write(file := folder / "model.safetensors", TENSORS)
    known = Weights.of(before := read(folder))
    known.written["a"] = before.written
    overwrite(file, starts["embed"] + 100_000, b"x", keep_time=False)
    after = read(folder)
    assert known.match(before, "a") and not known.match(after, "a") and Weights.of(after).name != known.name
    assert known.match(after, "b") and known.is_unproven(after)


def test_700_gb_cost_one_small_read_of_each_tensor(folder, monkeypatch):
    for shard in range(70):
        write(folder / f"model-{shard}.safetensors", dict.fromkeys(map(str, range(20)), 500_000_000))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    monkeypatch.setattr(model_files, "_whole", None)
    assert read(folder).is_sampled and len(sizes) < 1600 and sum(sizes) < 7 << 20


@pytest.mark.parametrize("content", [b"", b"\xff" * 64, (20).to_bytes(8, "little") + b"[1]" + b" " * 17])
def test_a_half_written_shard_is_left_for_vllm_to_refuse(folder, content):
    write(folder / "a.safetensors", TENSORS)
    before = read(folder)
    (folder / "model.safetensors").write_bytes(content)
    assert read(folder).weights != before.weights
