"""What llama.cpp's converter does to a model's values, and undoing that.

A tensor under its GGUF name is right as it is. Under another, that name says which layout is meant.
"""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from ckpttool._base.hints import Words, either, named, phrase, repairing
from ckpttool._base.keys import folded
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, listed
from ckpttool._conventions.layouts import META_ROTARY, ROTARY_PATTERN
from ckpttool._io.foreign.gguf_file import ARCHITECTURE, Blocks
from ckpttool._tensor.computed import Computed
from ckpttool._tensor.lazy import LazyTensor, Shape
from ckpttool._tensor.storage import Storage
from ckpttool._tensor.views import gathered_axes
from ckpttool._weights.doubts import how_to_prove
from ckpttool._weights.plan import Plan
from ckpttool._weights.state_dict import StateDict
from ckpttool._weights.steps.rebuild import in_place
from ckpttool._weights.transforms.arithmetic import Plus
from ckpttool._weights.transforms.base import Transform
from ckpttool._weights.transforms.rearrange import Rearrange

_GEMMAS = ("gemma", "gemma2", "gemma3")
# The converter changes nothing else in these. Each has the values of transformers' `model_type`
# for which it is written.
KNOWN = {
    "llama": ("llama", "mistral", "ministral", "mixtral"),
    "gemma3": ("gemma3", "gemma3_text"),
    **{one: (one,) for one in ("gemma", "gemma2", "qwen2", "qwen3", "phi3", "starcoder2", "gpt2")},
}

BLOCK = r"(?:^|\.)blk\.(\d{1,6})\."
_QUERY_OR_KEY = r"\.attn_([qk])\.(weight|bias)$"
# As transformers names them.
_PROJECTION = r"(^|\.)self_attn\.[qk]_proj\."
_GEMMA_NORM = r"(_layernorm|self_attn\.[qk]_norm|(^|\.)norm)\.weight$"
_CONV1D = r"(^|\.)(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.weight$"


class Unconverted(NamedTuple):
    """The renamed keys whose values may not be what their names promise."""

    wrong: dict[str, Transform | None]  # each with what undoes the change, unless it is too late
    doubts: dict[str, list[str]]  # by the reason

    def words(self) -> str:
        keys = listed(folded(self.wrong), 3)
        if all(self.wrong.values()):
            return f"{keys}: still as llama.cpp keeps them, in another order or with 1 added"
        return f"{keys}: changed, but not as this file's architecture and number of heads require"

    def advice(self) -> Words:
        if all(self.wrong.values()):
            return phrase("{} undoes that", either(repairing("auto"), named("auto")))
        return phrase("start from the recipe that {auto} and {save_recipe} write for this file")


class MadeFrom(NamedTuple):
    """How a present tensor comes from a stored one."""

    name: str  # the stored one's
    through: tuple[Storage, ...]  # what steps put in between, other than dequantizing


def stored_tensors(state: StateDict) -> Mapping[str, Any]:
    """The file's tensors, if they have llama.cpp's names. Other programs keep torch's."""
    root = (state.origin.turned_to or state.origin).root if state.origin else None
    names = root if isinstance(root, dict) else ()
    has_blocks = any(isinstance(name, str) and re.search(BLOCK, name) for name in names)
    return {str(name): root[name] for name in names} if root and has_blocks else {}


def origins(state: StateDict) -> dict[str, list[MadeFrom]]:
    """For each key, the stored tensors that its values come from."""
    known: dict[Storage, tuple[str, bool]] = {}
    for name, value in stored_tensors(state).items():
        if isinstance(value, Blocks):
            known[value.codes] = name, True
        elif isinstance(value, LazyTensor):
            known[value.storage] = name, False

    def behind(storage: Storage, through: tuple[Storage, ...]) -> Iterator[MadeFrom]:
        if storage in known:
            name, is_quantized = known[storage]
            yield MadeFrom(name, through[:-1] if is_quantized else through)
        else:
            for source in storage.sources:
                yield from behind(source, (*through, storage))

    tensors = ((k, v) for k, v in state.entries.items() if known and isinstance(v, LazyTensor))
    return {key: list(behind(value.storage, ())) for key, value in tensors}


def architecture_of(state: StateDict) -> str:
    return state.origin.header.get(ARCHITECTURE, "") if state.origin else ""


def setting(state: StateDict, name: str) -> str | None:
    """The architecture's setting: `block_count` gives the file's `llama.block_count`."""
    return state.origin.header.get(f"{architecture_of(state)}.{name}") if state.origin else None


def pending(state: StateDict, wanted: Mapping[str, Any] | None = None) -> Unconverted:
    """Find what is yet to be undone. `wanted` are a target's tensors."""
    found = Unconverted({}, {})
    has_conv1d = any(
        key.endswith("attn.c_attn.weight") and shape[1:] == (3 * shape[0],)
        for key, value in (wanted or {}).items()
        if (shape := getattr(value, "shape", None))
    )
    stored = stored_tensors(state)
    for key, sources in origins(state).items():
        if wanted is not None and key not in wanted:
            continue
        for name, through in sources:
            if f".{key}".endswith(f".{name}"):
                continue
            need = _need(state, name, key, has_conv1d=has_conv1d)
            if isinstance(need, str):
                found.doubts.setdefault(need, []).append(key)
                break
            if not _is_as_needed(need, MadeFrom(name, through), stored[name].shape, key):
                found.wrong[key] = None if through else need
    return found


def _need(state: StateDict, name: str, key: str, *, has_conv1d: bool) -> Transform | str | None:
    """What the tensor `name` needs to be right as `key`; or in words, why that is not known."""
    architecture = architecture_of(state)
    if not architecture:
        return "they come from a GGUF file, whose architecture is not recorded here"
    if architecture not in KNOWN:
        return f"it is not known how llama.cpp changes the values of {clipped(architecture, 40)}"
    if "_exps." in name:
        return "it is not known how the model keeps its experts"
    if match := re.search(_QUERY_OR_KEY, name):
        # llama.cpp's Llama pairs neighbouring rows, as Meta's does. The rest are as transformers'.
        is_metas = not set(META_ROTARY).isdisjoint(key.split("."))
        if is_metas == (architecture == "llama"):
            return None
        if architecture == "llama" and re.search(_PROJECTION, key):
            return _halves(state, key, is_key=match[1] == "k")
        return "nothing shows which rows the model's rotary embedding pairs"
    if architecture in _GEMMAS and name.endswith("norm.weight"):
        is_known = re.search(_GEMMA_NORM, key) and state.entries[key].dtype.kind == "float"
        return Plus(-1.0) if is_known else "nothing shows whether the model's norms add 1"
    if architecture == "gpt2" and has_conv1d and re.search(_CONV1D, key):
        return Rearrange.permuting((1, 0)) if len(state.entries[key].shape) == 2 else None
    return None


def _halves(state: StateDict, key: str, *, is_key: bool) -> Transform | str:
    """The step that puts the two rows of each rotary pair half a head apart."""
    text = setting(state, "attention.head_count") or ""
    text = (setting(state, "attention.head_count_kv") or text) if is_key else text
    heads, shape = int(text) if re.fullmatch("[0-9]{1,9}", text) else 0, state.entries[key].shape
    if not (heads and shape) or shape[0] % (2 * heads):
        return "the file states no number of heads that suits them"
    return Rearrange(ROTARY_PATTERN, (("h", heads), ("two", 2)))


def _is_as_needed(need: Transform | None, source: MadeFrom, shape: Shape, key: str) -> bool:
    """Whether the steps did what is needed, and not what only another file would need."""
    name, through = source
    if re.search(_QUERY_OR_KEY, name):
        sizes = [shape[0] // dict(need.axes)["h"]] if isinstance(need, Rearrange) else []
        return _reordered_heads(through, math.prod(shape[1:])) == sizes
    if name.endswith("norm.weight") and re.search(_GEMMA_NORM, key):
        return any(isinstance(storage, Computed) for storage in through) == bool(need)
    return not need or any(map(gathered_axes, through))


def _reordered_heads(through: tuple[Storage, ...], width: int) -> list[int]:
    """The size of a head, for each step that took neighbouring rows of this width apart."""
    return [
        2 * size
        for storage in through
        for outer, (size, stride) in pairwise(gathered_axes(storage))
        if outer == (2, width) and stride == 2 * width
    ]


def undone(plan: Plan, wanted: Mapping[str, Any] | None = None) -> Plan:
    """Give each renamed key the layout that its name promises."""
    keys = {key: one for key, one in pending(plan.weights, wanted).wrong.items() if one}
    message = f"undid what llama.cpp's converter does to {listed(folded(keys), 3)}"
    return plan.then(in_place(keys)).noting(*[Note("mended", message)] * bool(keys))


def layout_notes(state: StateDict) -> list[Note]:
    """The refusal for keys that were only renamed, and a warning where that may not be enough."""
    found = pending(state)
    notes = [Note("foreign-layout", found.words(), found.advice())] * bool(found.wrong)
    for reason, keys in found.doubts.items():
        notes.append(Note("unproven", f"{listed(folded(keys), 3)}: {reason}", how_to_prove(state)))
    return notes
