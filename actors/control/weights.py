"""Decides which weights a version has, from the files that its workers find. It does no I/O, but changes the roster.

A model's folder can be overwritten while the application runs. A worker that starts afterwards cannot have the old
weights, so the fleet rolls to the new ones, as in any other update. Meanwhile, workers with old and new weights share
no KV or embeddings.
"""

from dataclasses import replace

from ray_epd.actors.control import changes
from ray_epd.actors.control.state import Roster, Version, Weights
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.configs.errors import DeploymentError

_RETRY_S = 300.0  # the wait before a failed update to new weights is retried, as a node's copy may have been incomplete


def identify(roster: Roster, version: Version, files: ModelFiles, node: str, *, rewritten: bool = False) -> str:
    """Returns the name of the weights that `node` has, and begins an update if they are new.

    `rewritten` says that another node's files have been written to since the serving weights were read there. Raises
    DeploymentError, with the reason, if the version cannot use the files.
    """
    known = version.weights = version.weights or Weights.of(files)
    is_serving = roster.current is not None and known is roster.current.weights
    if not known.match(files, node) or (rewritten and is_serving and known.is_unproven(files)):
        known = _roll(roster, version, known, files, node)
    # The sampled hash matches the new weights, but the modification times show that this node still has the old files.
    if files.is_sampled and known.written_before.get(node) == files.written:
        raise DeploymentError(
            f"the files of '{version.config.model}' have been written to on some nodes only, and so may differ between "
            "nodes; copy them to each"
        )
    known.written[node] = files.written
    return known.name


def _roll(roster: Roster, version: Version, known: Weights, files: ModelFiles, node: str) -> Weights:
    current, changed = roster.current, f"the files of '{version.config.model}' have changed"
    if current is None or known is not current.weights:  # they were read only for this start or update
        raise DeploymentError(
            f"{changed} since another worker read them, or differ between nodes; give each the same, complete files"
        )
    if files.read_by_proxies != known.files.read_by_proxies:
        raise DeploymentError(
            f"{changed}, and with them its config, tokenizer or templates, which running proxies cannot read "
            "again; put the old files back, or apply a config whose `model` names the new ones by another path"
        )
    new = Weights.of(files)
    if new.files.content == known.files.content:
        new.written_before = {other: stamp for other, stamp in known.written.items() if other != node}
    if version is not current:  # an update is starting workers anyway, and now replaces them all
        version.weights = new
    elif roster.update:
        raise DeploymentError(f"{changed}; the fleet will roll to them after the update that is being checked")
    elif (failed := roster.failed_weights) and failed.match(files, node) and roster.now < failed.failed_at + _RETRY_S:
        raise DeploymentError(
            f"{changed}, and the update to them failed; put the old files back, or mend these and run `epd apply`"
        )
    else:
        changes.propose(roster, replace(current, replicas=dict(current.replicas), weights=new), because=changed)
    return new
