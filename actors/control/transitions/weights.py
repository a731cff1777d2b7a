"""Decides which weights a version has, from the files that its workers find.

A model's folder can be overwritten while the application runs. A worker that starts afterwards cannot have the old
weights, so the fleet rolls to the new ones, as in any other update. Meanwhile, workers with old and new weights share
no KV or embeddings.
"""

import dataclasses

from msgspec.structs import replace

from ray_epd.actors.control.spec import Version, Weights
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import Step
from ray_epd.actors.control.transitions import rollouts
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.configs.errors import DeploymentError

_RETRY_S = 300.0  # the wait before a failed update to new weights is retried, as a node's copy may have been incomplete


def identify(state: State, version: Version, files: ModelFiles, node: str, *, rewritten: bool) -> tuple[State, str]:
    """Pins the weights that `node` has, or begins an update if they are new. Also returns their name.

    `rewritten` says that another node's files have been written to since the serving weights were read there. Raises
    DeploymentError, with the reason, if the version cannot use the files.
    """
    if (known := version.weights) is None:
        state = state.with_version(version, weights=(known := Weights.of(files, state.status.wall)))
    elif not known.match(files, node) or (rewritten and _is_serving(state, version) and known.is_unproven(files)):
        state, known = _roll(state, version, known, files, node)
    # The sampled hash matches the new weights, but the modification times show that this node still has the old files.
    if files.is_sampled and known.written_before.get(node) == files.written:
        raise DeploymentError(
            f"the files of '{version.config.model}' have been written to on some nodes only, and so may differ between "
            "nodes; copy them to each"
        )
    known = replace(known, written={**known.written, node: files.written})
    if files.is_sampled and state.current is None and all(w.step <= Step.CONFIGURE for w in state.workers.values()):
        return _named_by_all_nodes(state, version, known)
    for other in state.versions:
        if other.model == version.model and other.weights and other.weights_name == known.name:
            state = state.with_version(other, weights=known)
    return state, known.name


def _named_by_all_nodes(state: State, version: Version, known: Weights) -> tuple[State, str]:
    """Renames weights that no worker has loaded yet, so that their name does not depend on which node reported first.

    A disk cache's keys have that name, and should be the same after a restart.
    """
    stamps = " ".join(sorted({*known.written.values()}))
    name = Weights.of(dataclasses.replace(known.files, written=stamps)).name
    for worker_id in [worker_id for worker_id, w in state.workers.items() if w.member.weights == known.name]:
        state = state.with_member(worker_id, weights=name)
    return state.with_version(version, weights=replace(known, name=name)), name


def _is_serving(state: State, version: Version) -> bool:
    """Whether the version's weights are those of the current version."""
    current = state.current
    return current is not None and (version.model, version.weights_name) == (current.model, current.weights_name)


def _roll(state: State, version: Version, known: Weights, files: ModelFiles, node: str) -> tuple[State, Weights]:
    current, changed = state.current, f"the files of '{version.config.model}' have changed"
    if current is None or not _is_serving(state, version):  # they were read only for this start or update
        raise DeploymentError(
            f"{changed} since another worker read them, or differ between nodes; give each the same, complete files"
        )
    if files.read_by_proxies != known.files.read_by_proxies:
        raise DeploymentError(
            f"{changed}, and with them its config, tokenizer or templates, which running proxies cannot read "
            "again; put the old files back, or apply a config whose `model` names the new ones by another path"
        )
    new = Weights.of(files, state.status.wall)
    if new.files.content == known.files.content:
        new = replace(new, written_before={other: stamp for other, stamp in known.written.items() if other != node})
    if version.number != current.number:  # an update is starting workers anyway, and now replaces them all
        return state.with_version(version, weights=new).with_rollout(progress=None, canaries={}, passed=()), new
    if state.update:
        raise DeploymentError(f"{changed}; the fleet will roll to them after the update that is being checked")
    if (failed := state.status.failed_weights) and failed[0].match(files, node) and state.now < failed[1] + _RETRY_S:
        raise DeploymentError(
            f"{changed}, and the update to them failed; put the old files back, or mend these and run `epd apply`"
        )
    return rollouts.begin(state, replace(current, weights=new), "new weights"), new
