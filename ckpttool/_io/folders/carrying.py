"""Which of a folder's files go with the model: all but weights and a trainer's own."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._io import accounting
from ckpttool._io.file_set import SHARD_NAME
from ckpttool._io.folders import names as rules
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location

_WEIGHTS = (
    rf"{rules.OTHER_WEIGHTS}|{SHARD_NAME}|\.safetensors$|\.index\.(\w+\.)?json$"
    r"|^(diffusion_)?(pytorch|adapter)_model"
)
_SECRETS = (
    r"^\.|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|ppk)$|^(kaggle|service.account).*json$"
    r"|(?i:(^|[-_.])(token|api.?key|password|secret|credential)(\.txt)?$)"
    r"|(?i:^(client.)?(secret|credential|password)s?\b|^token\.)"
)
# What may be a secret; and a run's state, logs and results.
_NOT_THE_MODELS = (
    rf"{_SECRETS}|^({rules.TRAINING_STATE}).*\.(pt|pth|bin|pkl)$|^({rules.TRAINING_STATE})(_[0-9]+)?$"
    rf"|^{rules.DEEPSPEED_FILE}$|tfevents|\.(log|out|err)$|^(trainer_(state|log)|fsdp_config)\.json"
    r"|^(all|train|eval|predict)_results\.json$|^(checkpoint-|global_step)[0-9]+$"
    rf"|^({rules.LATEST}|zero_to_fp32\.py|__pycache__|runs|logs|wandb|mlruns|lightning_logs)$"
)
_DEEPEST = 8


class Sorted(NamedTuple):
    """Paths within a folder."""

    carried: list[str]
    left: list[str]  # a folder stands for all that is in it


def sort_files(folder: Location, modules: Collection[str] = (), within: str = "") -> Sorted:
    """A subfolder with weights is another model, and stays, unless it is one of the `modules`."""
    found, place = Sorted([], []), folder.child(within) if within else folder
    for name in place.listing() or ():
        path, child = f"{within}/{name}".lstrip("/"), place.child(name)
        try:
            stays = bool(re.search(_NOT_THE_MODELS, name)) or _leads_away(folder, path)
            inside = None if stays else child.listing()
        except CheckpointError:  # such as lost+found
            stays, inside = True, None
        if stays or inside is None:
            (found.left if stays or _is_weights(child) else found.carried).append(path)
        elif path.count("/") >= _DEEPEST or (path not in modules and _is_a_model(inside)):
            found.left.append(f"{path}/")
        else:
            for paths, inner in zip(found, sort_files(folder, modules, path), strict=True):
                paths += inner
        if len(found.carried) > limits.CARRIED_FILES:
            message = f"{folder.name} has over {limits.CARRIED_FILES:,} files beside its weights"
            hint = "move what is not the model's, such as a data set, out of it"
            raise CheckpointError(message, code="limit", hint=hint)
    return found


def _is_weights(place: Location) -> bool:
    """A `.bin` may as well be a tokenizer's, or a speech model's n-grams."""
    name = place.basename
    is_in_doubt = name.endswith(rules.WEIGHTS_SUFFIXES)
    return bool(re.search(_WEIGHTS, name)) or (is_in_doubt and accounting.holds_weights(place))


def _is_a_model(names: Collection[str]) -> bool:
    pattern = rf"{_WEIGHTS}|\.(ckpt|pth|mlpackage)$|^{rules.DEEPSPEED_FILE}$"
    return any(re.search(pattern, name) for name in names)


def _leads_away(folder: Location, path: str) -> bool:
    """A stranger's link may name any file of the user's.

    The Hub's cache links to its `blobs`, and `cp -rs` to the same path beside the real weights.
    """
    if not isinstance(place := folder.child(path), LocalPath):
        return False
    if not os.path.islink(place.name):
        return not (os.path.isfile(place.name) or os.path.isdir(place.name))
    target, home = os.path.realpath(place.name), os.path.realpath(folder.name)
    is_blob = os.path.basename(os.path.dirname(target)) == "blobs"
    weights = (os.path.realpath(folder.child(name).name) for name in rules.USUAL_NAMES)
    is_twin = any(target == os.path.join(os.path.dirname(one), path) for one in weights)
    is_inside = target.startswith(os.path.join(home, ""))
    return not (os.path.isfile(target) and (is_blob or is_twin or is_inside))
