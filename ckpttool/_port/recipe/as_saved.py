"""The layout in which transformers saves a model, and the steps back to the model's own.

Since version 5, `save_pretrained` renames, cuts, joins and turns weights. What it does is learnt by
giving it tensors whose values are their own positions.
"""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ckpttool._port.search.regions import Copy
from ckpttool._port.search.stand_ins import Weights
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._torch.recording import Recorder
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.transforms.base import Unsuited

_Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class Saved(NamedTuple):
    state: StateDict  # its keys and shapes, without values
    kept: dict[str, str]  # saved key -> the model's own, for the tensors that are saved as they are
    copies: list[Copy]  # from the other saved keys to the model's own


def as_saved(old: Weights) -> Saved | None:
    """None if the model is saved as it is. Raises `Unsuited` if more happens than moving values."""
    library = sys.modules.get("transformers.core_model_loading")
    models = (one for one in old.model.modules() if hasattr(one, "save_pretrained"))
    model = next(models, None)
    if not library or model is None or model.state_dict().keys() != old.state.entries.keys():
        return None

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return dict(library.revert_weight_conversion(model, state))
        except Exception as error:
            raise Unsuited(f"its conversion raised {type(error).__name__}") from None

    shapes = {k: v.shape for k, v in old.state.entries.items() if isinstance(v, LazyTensor)}
    hollow = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    keys, saved = {id(tensor): key for key, tensor in hollow.items()}, convert(dict(hollow))
    kept = {key: keys[id(tensor)] for key, tensor in saved.items() if id(tensor) in keys}
    if all(kept.get(key) == key for key in shapes):
        return None
    blocks: dict[tuple[str, ...], dict[str, Shape]] = {}  # one at a time, to spare memory
    own = set(kept.values())
    for key in (key for key in shapes if key not in own):
        blocks.setdefault(tuple(re.findall(r"\.\d+\.", key)[:1]), {})[key] = shapes[key]
    copies = [copy for block in blocks.values() for copy in _copies(block, convert)]
    zeros = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in saved.items()}
    return Saved(StateDict(entries=dict(Recorder("the saved model").record(zeros))), kept, copies)


def _copies(shapes: Mapping[str, Shape], convert: _Convert) -> Iterator[Copy]:
    bounds = itertools.accumulate(map(math.prod, shapes.values()), initial=0)
    spans = dict(zip(shapes, itertools.pairwise(bounds), strict=True))
    numbered = {key: torch.arange(*spans[key], device="cpu").view(shapes[key]) for key in shapes}
    for source, tensor in convert(numbered).items():
        values = tensor.flatten()
        if values.is_floating_point():
            raise Unsuited(f"it computes {source}")
        for target, (start, end) in spans.items():
            if len(places := ((values >= start) & (values < end)).nonzero().flatten()):
                yield _strided(source, places, target, values[places] - start)


def _strided(source: str, sources: Tensor, target: str, targets: Tensor) -> Copy:
    """The copy that takes each position in `sources` to the one in `targets`."""
    places = torch.stack([sources, targets])
    sizes: list[int] = []
    strides: list[list[int]] = []
    while places.shape[1] > 1:
        steps = places.diff()
        breaks = (steps != steps[:, :1]).any(0).nonzero()
        size = 1 + (int(breaks[0]) if len(breaks) else steps.shape[1])
        is_regular = places.shape[1] % size == 0 and steps[1, 0] > 0
        if not is_regular or (places.view(2, -1, size).diff() != steps[:, :1, None]).any():
            raise Unsuited(f"it orders {source} in a way that no step can")
        sizes.insert(0, size)
        strides.insert(0, steps[:, 0].tolist())
        places = places[:, ::size].contiguous()
    old, new = zip(*strides or [[1, 1]], strict=True)
    return Copy(source, int(sources[0]), target, int(targets[0]), tuple(sizes or [1]), old, new)
