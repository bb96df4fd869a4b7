"""The steps that change values: averaging, casting, and putting in new buffers."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import is_available, option, phrase, spelt
from ckpttool._base.keys import GlobSet, folded, is_extra_state, leaf
from ckpttool._base.notes import Note
from ckpttool._base.options import Option
from ckpttool._base.text import counted, listed
from ckpttool._conventions.norms import VARIANCE
from ckpttool._tensor.computed import cast_storage, elementwise, keeping_ties
from ckpttool._tensor.dtypes import BY_NAME, FLOAT64, DType
from ckpttool._tensor.lazy import Composite, LazyTensor
from ckpttool._tensor.storage import Storage, spans
from ckpttool._tensor.views import packed
from ckpttool._weights.state_dict import StateDict, tied_groups
from ckpttool._weights.steps.base import Applied, Step, replacing
from ckpttool._weights.transforms.folds import vectors


@dataclass(frozen=True, eq=False)
class Average(Step):
    """Take the weighted mean with later state dicts. What is not floating comes from the last."""

    name = "average"
    mends = False

    others: Sequence[StateDict]
    shares: Sequence[float]  # this state's, then the others'; none is 0
    masks: Collection[str]  # keys that come from the last too
    spectral_norms: Sequence[Sequence[str]]  # the keys of a weight, and of vectors to find for it
    on_not_finite: Callable[[str], object]  # hears of such a key as its mean is read, and may raise

    def apply(self, state: StateDict) -> Applied:
        states = [state, *self.others]
        inputs = {
            key: [one.entries[key] for one in states]
            for key, value in state.entries.items()
            if isinstance(value, LazyTensor)
            and value.dtype.kind in ("float", "complex")
            and not is_extra_state(key)
            and key not in self.masks
        }
        means = keeping_ties(
            inputs, lambda key, ts: elementwise(ts, partial(self._mean, key), ts[0].dtype, key)
        )
        rest = state.but(
            entries={key: states[-1].entries[key] for key in state.entries},
            metadata=next((one.metadata for one in reversed(states) if one.metadata), None),
        )
        return replacing(self, rest, means | self._vectors(means))

    def saved(self) -> dict[str, Any]:
        return {"shares": [share / sum(self.shares) for share in self.shares]}

    def _vectors(self, means: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        found: dict[str, LazyTensor] = {}
        for side in (0, 1):
            parts = {keys[1 + side]: [means[key] for key in keys] for keys in self.spectral_norms}
            found |= keeping_ties(parts, partial(_vector, side))
        return found

    def _mean(self, key: str, blocks: Iterator[Any]) -> Any:
        """Return the mean of one block, summed in float64 with one input in memory at a time."""
        import numpy as np

        total: Any = None
        with np.errstate(all="ignore"):
            for share, block in zip(self.shares, blocks, strict=True):
                parts = block.view(block.real.dtype)  # a complex number's halves average separately
                term = parts if share == 1 else np.multiply(parts, share, dtype=np.float64)
                if total is None:
                    total = term.astype(np.float64)
                else:
                    total += term
            total /= sum(self.shares)
        if not np.isfinite(total).all():
            self.on_not_finite(key)
        return total.view(np.complex128) if block.dtype.kind == "c" else total


def _vector(side: int, key: str, parts: Sequence[LazyTensor]) -> LazyTensor:
    return vectors(parts, key)[side]


_VARIANCES = (VARIANCE, "moving_var", "variance")  # torch's, MXNet's, and Keras' or Paddle's


@dataclass(frozen=True, eq=False)
class Cast(Step):
    """Cast floating tensors. Like `Module.to()`, it leaves extra state alone."""

    name = "cast"
    mends = False

    dtype: str
    keep: tuple[str, ...] = ()  # globs of keys to spare, with the keys that are tied to them

    def keys(self, state: StateDict) -> list[str]:
        """Return the keys that it casts. Raises if a glob in `keep` matches no key."""
        is_kept, to = GlobSet(self.keep), BY_NAME[self.dtype]
        kept = set(filter(is_kept, state.entries)) if self.keep else set()
        if unmatched := [glob for glob in self.keep if glob not in is_kept.matched]:
            hint = (
                f"a glob, such as '*norm*', must match whole keys like {next(iter(state.entries))}"
            )
            message = phrase("{} matches no key", option("keep_dtype", unmatched[0]))
            raise CheckpointError(message, code="bad-rule", hint=hint)
        for group in tied_groups(state.entries) if kept else ():
            kept.update(group if kept.intersection(group) else ())
        return [
            key
            for key, value in state.entries.items()
            if isinstance(value, (LazyTensor, Composite))
            and value.dtype.kind == "float"
            and value.dtype is not to
            and not is_extra_state(key)
            and key not in kept
        ]

    def saved(self) -> dict[str, Any]:
        return {"dtype": self.dtype, **({"keep": self.keep} if self.keep else {})}

    def apply(self, state: StateDict) -> Applied:
        to = BY_NAME[self.dtype]
        floating = {key: state.entries[key] for key in self.keys(state)}
        plain = {key: [value] for key, value in floating.items() if isinstance(value, LazyTensor)}
        # Where one tensor covers a storage, the storage is cast, and every view of it stays a view.
        whole: dict[Hashable, Storage] = {}
        for key, (tensor,) in plain.items():
            if tensor.is_contiguous and tensor.nbytes == tensor.storage.nbytes:
                new = cast_storage(tensor.storage, tensor.dtype, to, key)
                whole.setdefault((tensor.storage, tensor.dtype), new)

        def cast(key: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
            if storage := whole.get((inputs[0].storage, inputs[0].dtype)):
                return dataclasses.replace(inputs[0], dtype=to, storage=storage)
            return elementwise(inputs, next, to, key)

        values: dict[str, Any] = keeping_ties(plain, cast)
        for key, value in floating.items():
            if isinstance(value, Composite):
                parts = (cast(key, [p]) if p.dtype.kind == "float" else p for p in value.parts)
                values[key] = dataclasses.replace(value, dtype=to, parts=tuple(parts))
        note = Note("cast", f"cast {counted(len(values), 'floating tensor')} to {self.dtype}")
        notes = [note]
        if to.is_float8 and values:
            message = f"{self.dtype} without scales keeps 2 or 3 bits, and loses the small weights"
            hint = phrase("compare the outputs; {keep_dtype} spares keys such as norms")
            notes.append(Note("unscaled-fp8", message, hint))
        return replacing(self, state, values)._replace(notes=notes)


def underflow_notes(entries: Mapping[str, Any], cast: Mapping[str, Any]) -> list[Note]:
    """Warn of variances that would be 0 in the dtypes that `cast` has for them. This reads them."""
    lost = [
        key
        for key, value in entries.items()
        if leaf(key).endswith(_VARIANCES)
        and _underflows(value, getattr(cast.get(key), "dtype", None))
    ]
    if not lost:
        return []
    message = (
        f"{cast[lost[0]].dtype.name} turns variances to zero in {listed(folded(lost), 3)}, "
        "so those norms divide by their eps alone"
    )
    globs = dict.fromkeys(f"*{leaf(key)}" for key in lost)
    sparing = spelt(Option("keep_dtype", (glob,)) for glob in globs)
    hint = (
        phrase("{} spares them", sparing)
        if is_available("keep_dtype")
        else "keep the model's norms in float32"
    )
    return [Note("underflow", message, hint)]


def _underflows(value: Any, to: DType | None) -> bool:
    if not (to and isinstance(value, LazyTensor)) or to in (value.dtype, FLOAT64):
        return False
    if not to.kind == value.dtype.kind == "float":
        return False
    from ckpttool._tensor.blocks import numbers  # imports numpy

    storage = packed(value)
    for span in spans(storage.nbytes):
        old = numbers.values(storage.read(*span), value.dtype)
        if old[numbers.values(numbers.rounded(old, to), to) == 0].any():
            return True
    return False


@dataclass(frozen=True, eq=False)
class ReplaceBuffers(Step):
    """Put in new values, such as recomputed BatchNorm statistics."""

    name = "replace-buffers"

    values: Mapping[str, LazyTensor]

    def apply(self, state: StateDict) -> Applied:
        return replacing(self, state, self.values)

    def saved(self) -> dict[str, Any]:
        return {"keys": list(self.values)}
