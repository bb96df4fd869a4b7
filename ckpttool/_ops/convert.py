"""`convert`: the same weights in another format or dtype."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ckpttool._base.hints import named
from ckpttool._base.options import CAST_DTYPES
from ckpttool._base.progress import Progress, progress_bar
from ckpttool._base.values import (
    FilePath,
    at_most_one,
    byte_count,
    dtype_name,
    need,
    path_of,
    several,
)
from ckpttool._io.guard import Guard
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import (
    Source,
    check_rules,
    name_of,
    open_source,
    plan_for,
    prepare,
    without_a_target,
)
from ckpttool._ops.writing import Written, write
from ckpttool._weights.plan import Plan
from ckpttool._weights.quantized import refuse_quantized, refuse_without_scales
from ckpttool._weights.rules import KeyRules, Keys
from ckpttool._weights.steps.values import Cast, underflow_notes

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


@operation(warns=True)
def convert(
    source: Source,
    output: FilePath,
    *,
    dtype: str | torch.dtype | None = None,
    keep_dtype: str | Iterable[str] = (),
    config_from: FilePath | None = None,
    max_shard_size: str | int | None = None,
    adapter_format: str | None = None,
    like: Source | None = None,
    force: bool = False,
    progress: bool = False,
    **keys: Unpack[Keys],
) -> Written:
    """Write the weights in another format or dtype, in constant memory and atomically.

    >>> ckpttool.convert("model.pth", "model.safetensors", dtype="bfloat16")

    Args:
        source: A path, a URL, an open binary file, or a mapping such as a state dict.
        output: A string that ends in ``/`` is a folder for ``from_pretrained``. A name that ends
            in ``.safetensors`` gets that format, and any other gets torch's.
        dtype: What to cast floating tensors to.
        keep_dtype: Globs of keys that are not cast.
        config_from: The folder with the config and the tokenizer, if they are not beside `source`.
        max_shard_size: Write a folder of shards, each of at most ``"5GB"``, say.
        adapter_format: ``"peft"`` or ``"kohya"``: write the LoRA in `source` in this spelling.
        like: With `adapter_format`, the pipeline or the model that the LoRA is for.
        force: Replace the output if it exists.
        progress: Show a progress bar.
        **keys: As for `load`.
    """
    spared = tuple(several(keep_dtype))
    need(named("dtype"), dtype is not None, keep_dtype=spared or None)
    need(named("like"), like is not None, adapter_format=adapter_format)
    need(named("adapter_format"), adapter_format is not None, like=like)
    cast = None if dtype is None else Cast(dtype_name("dtype", dtype, CAST_DTYPES), spared)
    size = None if max_shard_size is None else byte_count("max_shard_size", max_shard_size)
    destination = Destination(path=path_of(output, "output"), force=force, max_shard_bytes=size)
    if adapter_format is not None:
        others = {"lora": several(keys.get("lora")) or None, "fold": keys.get("fold")}
        at_most_one(adapter_format=True, config_from=config_from, max_shard_size=size, **others)
        with progress_bar(progress) as bar:
            return _respell(source, destination, adapter_format, like, cast, bar, keys)
    rules = key_rules(**keys)
    folder = None if config_from is None else path_of(config_from, "config_from")
    with (
        open_source(source, rules, config_from=folder) as checkpoint,
        progress_bar(progress) as bar,
    ):
        check_destination(destination, [checkpoint])
        plan = _cast(without_a_target(prepare(checkpoint, rules), rules), cast)
        written, notes = write(plan, destination, [checkpoint], bar)
    return Written(name_of(source), [plan], [*plan.notes, *notes], written, tells_if_clean=False)


def _cast(plan: Plan, cast: Cast | None) -> Plan:
    if not cast:
        return plan
    is_cast = set(cast.keys(plan.weights)).__contains__
    refuse_without_scales(plan.stored.entries, plan.weights.entries, is_cast, "a cast")
    refuse_quantized(plan.weights.entries, is_cast, "a cast")
    before, plan = plan.weights.entries, plan.then([cast])
    return plan.noting(*underflow_notes(before, plan.weights.entries))


def _respell(
    source: Source,
    destination: Destination,
    spelling: str,
    like: Source | None,
    cast: Cast | None,
    progress: Progress,
    keys: Keys,
) -> Written:
    """Write the LoRA in `source` in another spelling. A variant is one of the base's files."""
    from ckpttool._weights.lora.settings import Stated
    from ckpttool._weights.spellings.respelling import check_output, respelt

    check_output(spelling, destination)
    given = key_rules(**keys | {"fold": True})  # an alpha and a scale are the source's own
    rules = given._replace(fold=False, variant=None, dequantize=False)
    of_base = KeyRules(variant=given.variant, dequantize=given.dequantize, allow=given.allow)
    with open_source(source, rules) as checkpoint, open_source(like, of_base, "like") as base:
        guard = Guard.of_checkpoints([base], destination.named_in)
        destination = dataclasses.replace(destination, guard=guard)
        check_destination(destination, [checkpoint])
        check_rules(of_base, [model := plan_for(base, of_base)])
        plan, header, companions = respelt(
            prepare(checkpoint, rules),
            spelling,
            model.weights,
            Stated.of_rules(given),
            destination.is_folder,
        )
        if cast and spelling == "kohya":  # a rounded alpha would change every update
            cast = dataclasses.replace(cast, keep=(*cast.keep, "*.alpha"))
        plan, inputs = _cast(plan, cast), [dataclasses.replace(checkpoint, header=header)]
        written, notes = write(plan, destination, inputs, progress, companions=companions)
    return Written(name_of(source), [plan], [*plan.notes, *notes], written, tells_if_clean=False)
