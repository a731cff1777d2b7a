"""Captions pictures on a Ray cluster that serves ray-epd: python caption_dataset.py INPUT OUTPUT

INPUT is a folder of pictures, or a Parquet file with the columns `path` and `bytes`. OUTPUT gets Parquet files. Every
node must see both. Run it again after a failure, and Ray Data skips the rows that it has written.
"""

import sys

import ray
from ray import serve
from ray.data.checkpoint import CheckpointConfig

from ray_epd.app import ChatStage

source, target = sys.argv[1:]
ray.init(address="auto")
ray.data.DataContext.get_current().checkpoint_config = CheckpointConfig("path", f"{target.rstrip('/')}-checkpoint")

if source.endswith(".parquet"):
    pictures = ray.data.read_parquet(source)
else:
    pictures = ray.data.read_binary_files(source, include_paths=True)

captions = pictures.map_batches(
    ChatStage,
    fn_constructor_args=[serve.get_app_handle("epd")],
    fn_constructor_kwargs={"prompt": "Caption this.", "image_column": "bytes", "max_tokens": 24},
    batch_format="pyarrow",
    batch_size=256,
    compute=ray.data.ActorPoolStrategy(size=2),  # so that one keeps the fleet busy while the other's batch ends
    num_cpus=0.25,
)
captions.drop_columns(["bytes"]).write_parquet(target)
