"""What arithmetic might mend a trial that got stuck. Every number comes from the models' code."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckpttool._base.keys import join, leaf, parent, pattern
from ckpttool._port.search.orders import permutation, reordering_of
from ckpttool._port.search.placing import Addend, Amendment, Amendments
from ckpttool._port.search.regions import View
from ckpttool._port.search.survey import Survey, is_same_input, profile_of
from ckpttool._port.search.trial import Trial
from ckpttool._port.search.wiring import MatrixPart, selected
from ckpttool._run.verdict.outputs import partners
from ckpttool._weights.transforms.arithmetic import Reordering, Times

_Proposal = tuple[float, Amendments]  # with its cost
_MOST_SCALED = 6  # layers, the latest first
_MOST_GATES = 4


def amendments(trial: Trial, old: Survey, new: Survey) -> Iterator[_Proposal]:
    kinds = _Suspicion(trial, old, new)
    for find in (kinds.sums, kinds.factors, kinds.norms, kinds.classes, kinds.heads, kinds.gates):
        for cost, own in find():
            # What is right in one block is almost always right in the others.
            family = tuple(kinds.in_all_blocks(own))
            yield from [(cost, family)] * (family != own)
            yield from [(cost + 0.3 * (family != own), own)] * bool(own)


class _Suspicion:
    def __init__(self, trial: Trial, old: Survey, new: Survey) -> None:
        self._trial, self._old, self._new, self._placed = trial, old, new, trial.placed
        self._behind = [
            key for key in trial.keys_behind(trial.behind) if key in self._placed.copies
        ]
        self._doubted = trial.keys_behind(trial.behind & ~trial.confirmed)
        self._parts = [one for one in trial.parts if one.new.weight.key in self._doubted]

    def in_all_blocks(self, own: Amendments) -> Iterator[Amendment]:
        """Also for the later blocks, and for those side by side with it, as experts are."""
        settled = self._placed.marks.keys() - set(self._doubted)
        for key, change in own:
            alike = (k for k in self._new.values if pattern(k) == pattern(key) and k != key)
            shape, is_own = self._new.values[key].shape, isinstance(change, Addend)
            others = [k for k in alike if self._new.values[k].shape == shape and k not in settled]
            yield from ((one, change) for one in (key, *others * (not is_own)))

    def sums(self) -> Iterator[_Proposal]:
        """An old bias, or a row of a table, that has no place may belong in another weight."""
        spare = [*self._placed.cut_off]
        for part in self._parts:
            for bias, own in (
                (part.old.bias, part.new.bias),
                (part.old.habits.second_bias, part.new.habits.second_bias),
            ):
                is_spare = bias and not own and bias.key not in self._placed.taken
                if bias and is_spare and part.size == part.old.rows and len(bias.factors) <= 1:
                    spare.append(Addend(bias.key, bias.offset, part.size))
        for addend in dict.fromkeys(spare):
            keys = (key for key in self._doubted if self._new.values[key].numel() == addend.size)
            for rank, key in enumerate(key for key in keys if self._placed.copies_for(key)):
                if not any(addend in own for own in self._placed.amended.values()):
                    yield 0.1 * rank, ((key, addend),)

    def factors(self) -> Iterator[_Proposal]:
        """One model's code multiplies a layer's result, and the other's by another number."""
        seen: set[str] = set()
        for key in reversed(self._behind):
            if leaf(key).endswith("bias") or key in self._placed.amended or pattern(key) in seen:
                continue
            source = self._placed.copies[key][0].source
            ratios = list(_ratios(self._old.factors_after(source), self._new.factors_after(key)))
            own = (part.new.bias for part in self._trial.parts if part.new.weight.key == key)
            biases = {join(parent(key), "bias"), *(bias.key for bias in own if bias)}
            keys = [key, *(one for one in self._behind if one in biases)]
            seen.update([pattern(key)] if ratios else [])
            for rank, ratio in enumerate(ratios if len(seen) <= _MOST_SCALED else ()):
                cost = 0.3 + 0.5 * bool(rank) + 0.05 * len(seen)
                yield cost, tuple((one, Times(ratio)) for one in keys)

    def norms(self) -> Iterator[_Proposal]:
        """A norm whose input has its channels in another order, as after a join the other way."""
        for keys, profile in self._trial.normed:
            own = [key for key in keys if key in self._doubted and key in self._placed.copies]
            theirs = self._old.normed.get(self._placed.copies[own[0]][0].source) if own else None
            if theirs is not None and (index := permutation(theirs, profile, self._trial.limit)):
                fitting = (key for key in own if self._new.values[key].shape == (len(index),))
                yield 0.2, tuple((key, Reordering.by_index(index, 0)) for key in fitting)

    def classes(self) -> Iterator[_Proposal]:
        """The outputs are the old ones in another order, which a last layer's rows can undo."""
        outputs, wanted = self._trial.outputs, self._old.outputs
        for ours, theirs in partners(outputs, wanted).items():
            got, want = outputs[ours], wanted[theirs]
            for axis in range(1, got.ndim) if got.shape == want.shape else ():
                profiles = (profile_of(one, [axis]) for one in (want, got))
                if order := permutation(*profiles, 10 * self._trial.limit):  # type: ignore[call-arg]
                    yield from self._undoing(np.argsort(order))

    def _undoing(self, order: np.ndarray) -> Iterator[_Proposal]:  # type: ignore[type-arg,unused-ignore]
        moved = np.flatnonzero(order != np.arange(len(order)))
        for part in self._parts:
            first, last = max(moved[-1] + 1 - part.size, 0), min(moved[0], len(order) - part.size)
            for start in dict.fromkeys((last, first)) if first <= last else ():
                yield 0.2, self._rows([part], order[start : start + part.size] - start)

    def heads(self) -> Iterator[_Proposal]:
        """Heads that share k and v may lie together, or in turns."""
        for query, shared in itertools.permutations(self._parts, 2):
            count, rest = divmod(query.size, shared.size)
            if count > 1 and not rest and is_same_input(query.new.profile, shared.new.profile):
                sizes = query.new.habits.sizes & query.old.habits.sizes & shared.new.habits.sizes
                for head in sorted(
                    n for n in sizes if 1 < n < shared.size and shared.size % n == 0
                ):
                    for first in dict.fromkeys((count, shared.size // head)):
                        rows = np.arange(query.size).reshape(first, -1, head).transpose(1, 0, 2)
                        yield 0.6, self._rows([query], rows.reshape(-1))

    def gates(self) -> Iterator[_Proposal]:
        """Matrices whose results are added, and then cut into gates, have those in one order."""
        by_size: dict[int, list[MatrixPart]] = {}
        for part in self._trial.parts:
            if part.new.weight.key in self._behind and part.size == part.new.rows:
                by_size.setdefault(part.size, []).append(part)
        for size, parts in by_size.items():
            together = [one for one in parts if any(_are_near(one, other) for other in self._parts)]
            cuts = (cut for one in together for side in one[:2] for cut in side.habits.cuts)
            counts = {
                len(cut.sizes) for cut in cuts if cut.groups == 1 and len(set(cut.sizes)) == 1
            }
            # A bias may be added to their sum, and so belong to neither.
            vectors = [key for key in self._doubted if self._new.values[key].shape == (size,)]
            for count in (n for n in counts if n <= _MOST_GATES and together[1:]):
                for order in itertools.islice(itertools.permutations(range(count)), 1, None):
                    rows = np.arange(size).reshape(count, -1)[list(order)].reshape(-1)
                    moved = sum(at != one for at, one in enumerate(order))
                    own = self._rows(together, rows)
                    lone = (key for key in vectors if own and key not in dict(own))
                    own += tuple((key, Reordering.by_index(rows.tolist(), 0)) for key in lone)
                    yield 0.2 + 0.05 * moved, own

    def _rows(self, parts: Sequence[MatrixPart], index: Iterable[int]) -> Amendments:
        """These parts of matrices, and of their biases, with their rows taken by `index`."""
        order, found = [int(one) for one in index], []
        views: list[View | None] = [
            selected(view, part.new_rows)
            for part in parts
            for view in (part.new.weight, part.new.bias)
        ]
        for view in filter(None, views):
            if not (
                change := reordering_of(view, 0, order, tuple(self._new.values[view.key].shape))
            ):
                return ()
            found.append((view.key, change))
        return tuple(dict.fromkeys(found))


def _are_near(a: MatrixPart, b: MatrixPart) -> bool:
    """Whether the two matrices may belong to one recurrent cell."""
    one, other = a.new.weight.key, b.new.weight.key
    numbers = (["".join(filter(str.isdigit, key)), "reverse" in key] for key in (one, other))
    return a.size == b.size and next(numbers) == next(numbers)


def _ratios(old: Sequence[float], new: Sequence[float]) -> Iterator[float]:
    """What a weight must make up for: all of the factors, or else just one."""
    found: list[float] = [1.0]
    whole = math.prod(old) / math.prod(new)
    for ratio in (whole, *old[:3], *(1 / one for one in new[:3])):
        if math.isclose(whole, 1, rel_tol=1e-6):
            return
        if (
            not any(math.isclose(ratio, one, rel_tol=1e-6) for one in found)
            and 0 < abs(ratio) < 1e9
        ):
            found.append(ratio)
            yield ratio
