"""timm's and torchvision's models, where a name settles all but the classes and the channels."""

import contextlib
import importlib
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from ckpttool._base.progress import Progress
from ckpttool._identify.builds import Budget, Build, Builds, GaveUp
from ckpttool._identify.finding import Fit, fit_of
from ckpttool._identify.hollow import OutOfBounds, unnoticed
from ckpttool._identify.registries.sources import folder_of, text_of
from ckpttool._identify.shapes import Wanted, masked
from ckpttool._identify.solving import Solver

USUAL = ("num_classes", "in_chans", "aux_logits", "aux_loss")  # that any fine-tune may change
_SIZES = ("img_size", "image_size")
_OF_TORCH = {"out_proj", "parametrizations", "weight"}
_NAME = re.compile(r"""(?:self\.|['"])([A-Za-z_]+)|[ (]([A-Za-z_]+)[0-9]*=""")
_IMPORT = re.compile(r"(?m)^from (?:timm\.models)?\.(\w+) import")
_MOST_SECONDS = 25.0


class _Entry(NamedTuple):
    spec: str
    function: Callable[..., Any]


def fits_by_name(wanted: Wanted, progress: Progress) -> list[Fit]:
    """Those that fit, and those that come near."""
    entries = [*_of_timm(wanted), *_of_torchvision(wanted)]
    progress.start("timm and torchvision", None, " models")
    found, budget = list[Fit](), Budget(_MOST_SECONDS, len(entries) + 1)
    sieve = _Sieve(wanted)
    with unnoticed():
        for entry in itertools.takewhile(lambda _: not budget.is_spent, entries):
            with contextlib.suppress(GaveUp):
                found += _tried(entry, wanted, sieve, progress)
    return found


def _names_in(*paths: Path) -> set[str]:
    """What this code may call its layers: attributes, keywords and strings, up to any number."""
    return {a or b for path in paths for a, b in _NAME.findall(text_of(path))}


def _knows(wanted: Wanted, own: set[str], of_layers: set[str]) -> bool:
    """Whether a model's code has the names in the file's keys, of which a few may be renamed."""
    names = {name for key in wanted.patterns for name in _segments(key)[:-1]}
    if len(names - own - of_layers - _OF_TORCH) > len(names) // 10:
        return False
    firsts = (
        {name for key in wanted.patterns for name in _segments(key.removeprefix(start))[:1]}
        for start in map(masked, wanted.prefixes())
    )
    return any(len(one - own) <= len(one) // 4 for one in firsts)


def _segments(pattern: str) -> list[str]:
    return [name for one in pattern.split(".") if (name := one.partition("#")[0])]


def _of_timm(wanted: Wanted) -> Iterator[_Entry]:
    if not (root := folder_of("timm")):
        return
    files = {path.stem: path for path in sorted((root / "models").glob("*.py"))}
    names = {module: _names_in(path) for module, path in files.items()}
    prefixes = {*_segments(masked(wanted.prefixes()[-1]))}
    of_layers = _names_in(*(root / "layers").glob("*.py")) | prefixes
    imports = {
        module: {*_IMPORT.findall(text_of(path))} & files.keys() for module, path in files.items()
    }
    for module, direct in imports.items():
        used = {module, *direct}.union(*(imports[one] for one in direct))
        own = set[str]().union(*(names[one] for one in used))
        if _knows(wanted, own, of_layers):
            timm = importlib.import_module("timm")
            for name in timm.list_models(module=module):
                yield _Entry(f"timm:{name}", _timms(timm, name))


def _timms(timm: Any, name: str) -> Callable[..., Any]:
    return lambda **arguments: timm.create_model(name, **arguments)


def _of_torchvision(wanted: Wanted) -> Iterator[_Entry]:
    if not (root := folder_of("torchvision")):
        return
    names = _names_in(*(root / "models").rglob("*.py"), *(root / "ops").glob("*.py"))
    if _knows(wanted, names, {*_segments(masked(wanted.prefixes()[-1]))}):
        models = importlib.import_module("torchvision.models")
        for name in models.list_models(exclude="quantized_*"):
            function = models.get_model_builder(name)
            yield _Entry(f"{function.__module__.rpartition('.')[0]}:{name}", function)


def _tried(entry: _Entry, whole: Wanted, sieve: "_Sieve", progress: Progress) -> Iterator[Fit]:
    search = Solver(builds := Builds(entry.function, whole, {}, progress))
    with sieve.stopping_others():
        built = search.plain_start()
    if built.error:
        return
    prefix = min(whole.prefixes(), key=lambda one: whole.under(one).distance(built.shapes))
    builds.aim_at(wanted := whole.under(prefix))
    built = Build(built.values, built.shapes, wanted.distance(built.shapes))
    if built.distance and _is_at_its_ends(built, wanted):
        built = _solved(search, built)
    yield fit_of(search, built, entry.spec, prefix, ())._replace(examine=dict)


def _is_at_its_ends(built: Build, wanted: Wanted) -> bool:
    """Whether all that differs could be a stem, a head, or a table of positions."""
    left = wanted.leftovers(built.shapes)
    lone = (key for key in (*left.missing, *left.unexpected) if key not in wanted.constants)
    return len(left.other_shapes) <= 40 and sum("aux" not in key.lower() for key in lone) <= 8


def _solved(search: Solver, built: Build) -> Build:
    builds = search.builds
    builds.budget = Budget(_MOST_SECONDS, 40)
    builds.build(built.values, is_watched=True)
    builds.arguments = {k: one for k, one in builds.arguments.items() if k in (*USUAL, *_SIZES)}
    built = search.solve(built, takes_detours=False)
    builds.budget = Budget(_MOST_SECONDS)
    return search.tidied(built, USUAL)


class _Sieve:
    """Most models are ruled out by their first few layers, which spares building the rest."""

    def __init__(self, wanted: Wanted) -> None:
        self._shapes, self._count = set(wanted.shapes.values()), len(wanted.shapes)
        self._stems = {(one[0], *one[2:]) for one in self._shapes if one and len(one) > 2}
        self._names = {name for pattern in wanted.patterns for name in pattern.split(".")}

    @contextlib.contextmanager
    def stopping_others(self) -> Iterator[None]:
        made, others, thread = 0, 0, threading.get_ident()

        def count(is_known: bool) -> None:
            nonlocal made, others
            made, others = made + 1, others + (not is_known)
            # Some constructors make a layer only to look at it, or drop a bias again.
            if others > 7 + made // 12 or made > 1.5 * self._count + 20:
                raise OutOfBounds("it is another model")

        def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
            if threading.get_ident() == thread and parameter is not None:
                shape = tuple(parameter.shape)
                is_stem = shape[1:2] == (3,) and (shape[0], *shape[2:]) in self._stems
                count(shape in self._shapes or is_stem)

        def on_module(module: nn.Module, name: str, inner: nn.Module | None) -> None:
            has_weight = inner is not None and inner._parameters.get("weight") is not None
            if has_weight and threading.get_ident() == thread and masked(name) not in self._names:
                count(False)

        with (
            register_module_parameter_registration_hook(on_parameter),
            register_module_module_registration_hook(on_module),
        ):
            yield
