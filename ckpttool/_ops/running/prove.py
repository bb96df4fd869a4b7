"""The public `compare` and `port`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ckpttool._base.errors import bad_argument
from ckpttool._base.notes import warn_about
from ckpttool._base.options import phrase
from ckpttool._base.progress import SILENT
from ckpttool._compare.result import Comparison, public

if TYPE_CHECKING:
    from torch import nn


def compare(
    a: nn.Module,
    b: nn.Module,
    batch: Any,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run two models on one input, and find the first layer at which they part.

    Both run in eval mode, each on its own device and in its own dtype, and come back as they were.

    Args:
        a: The model in question. Layers are named as it names them.
        b: The reference. It may have other names, nesting and memory layouts.
        batch: A tensor is the input, as is the first item of a tuple or list. A mapping becomes
            keyword arguments.
        forward: ``forward(model, batch)``, to replace that rule. It is called for both models.
        tolerance: The largest gap that passes, as a share of the largest output. By default
            each channel's gap is held against the models' own rounding, which is measured.

    Raises:
        CheckpointError: A model cannot be run, or returns no tensor. An exception from a model
            passes through unchanged.

    Example:
        >>> import torch, ckpttool
        >>> a = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        >>> b = torch.nn.Sequential(a[0], torch.nn.SiLU())
        >>> ckpttool.compare(a, b, torch.randn(8, 4)).first_layer
        '1'
    """
    from ckpttool._compare.comparing import compare_models
    from ckpttool._run.passes.runner import Runner, prepared, runnable

    check_tolerance(tolerance)
    first, second = (Runner(runnable(*one), forward, one[1]) for one in ((a, "a"), (b, "b")))
    with prepared(first, second):
        found = compare_models(first, second, batch, tolerance=tolerance)
    warn_about(note for note in found.notes if note.level == "warning")
    return public(found)


def port(
    source_model: nn.Module,
    model: nn.Module,
    batch: Any,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
) -> list[dict[str, Any]]:
    """Find which weights make `model` compute what `source_model` does, prove it, and load them.

    Apart from those weights, both models come back as they were.

    Args:
        source_model: The old model, with its weights loaded.
        model: The new one.
        batch: One input, as for `compare`. A second is made from it for the proof.
        forward: ``forward(model, batch)``, as for `compare`.
        tolerance: As for `compare`.

    Returns:
        The recipe. ``load_into(model, path, recipe=recipe)`` applies it to any other weights of
        the old model, also as ``save_pretrained`` writes them, and refuses other sizes.

    Raises:
        CheckpointError: With the code ``not-equivalent``, no mapping was found, or the input
            cannot tell two mappings apart. The message says which, and `model` is unchanged.

    Example:
        >>> import torch, ckpttool
        >>> old, new = torch.nn.Conv1d(3, 5, 1), torch.nn.Conv1d(3, 5, 1)
        >>> ckpttool.port(old, torch.nn.Sequential(new), torch.randn(2, 3, 7))
        [{'expect': 'weight', 'shape': [5, 3, 1]}, {'rename': 're:^', 'to': '0.'}]
    """
    from ckpttool._port.porting import port_models
    from ckpttool._run.passes.runner import Runner, runnable

    check_tolerance(tolerance)
    models = (source_model, "the old model"), (model, "the new model")
    old, new = (Runner(runnable(one, name), forward, name) for one, name in models)
    done = port_models(old, new, batch, tolerance=tolerance, progress=SILENT, must_settle=True)
    warn_about(done.notes)
    return done.steps


def check_tolerance(tolerance: Any) -> None:
    is_number = isinstance(tolerance, int | float) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise bad_argument(phrase("{tolerance} is a number from 0 up, not {}", repr(tolerance)))
