"""Captions images on a Ray cluster that serves ray-epd: python caption_dataset.py INPUT OUTPUT

INPUT is a folder of images, or a Parquet file with the columns `path` and `bytes`. OUTPUT gets Parquet files, and
OUTPUT-checkpoint a list of the paths in them. Every node must see all three. Another run adds only the missing paths.
"""

import sys
from pathlib import Path

import ray
from pyarrow.fs import FileSelector, FileSystem
from ray import serve
from ray.data.checkpoint import CheckpointConfig

from ray_epd.app import ChatStage


def parquet_files(folder: str) -> list[str]:
    filesystem, path = FileSystem.from_uri(folder)
    files = filesystem.get_file_info(FileSelector(path, allow_not_found=True))
    return [file.base_name for file in files if file.extension == "parquet"]


source, target = (path.rstrip("/") if "://" in path else str(Path(path).absolute()) for path in sys.argv[1:])
checkpoint = f"{target}-checkpoint"
written, listed = parquet_files(target), parquet_files(checkpoint)
if written and not listed:
    sys.exit(f"{target} has rows that {checkpoint} does not list, so they could be doubled. Name another OUTPUT.")
if not written and any(".pending." not in name for name in listed):  # a pending file lists rows that were under way
    sys.exit(f"{checkpoint} lists rows that {target} lacks, so they would be skipped. Delete it to start anew.")

ray.init(address="auto")
context = ray.data.DataContext.get_current()
context.checkpoint_config = CheckpointConfig("path", checkpoint, delete_checkpoint_on_success=False)

if source.endswith(".parquet"):
    images = ray.data.read_parquet(source)
else:
    images = ray.data.read_binary_files(source, include_paths=True)

captions = images.map_batches(
    ChatStage,
    fn_constructor_args=[serve.get_app_handle("epd")],
    fn_constructor_kwargs={"prompt": "Caption this.", "image_column": "bytes", "max_tokens": 24},
    batch_format="pyarrow",
    batch_size=256,
    compute=ray.data.ActorPoolStrategy(size=2),  # so that one keeps the fleet busy while the other's batch ends
    num_cpus=0.25,
)
captions.drop_columns(["bytes"]).write_parquet(target)
