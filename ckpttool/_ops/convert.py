"""`convert`: the same weights in another format or dtype."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ckpttool._base.hints import named
from ckpttool._base.options import CAST_DTYPES
from ckpttool._base.progress import progress_bar
from ckpttool._base.values import FilePath, byte_count, dtype_name, need, path_of, several
from ckpttool._io.output import Destination, check_destination
from ckpttool._ops.operation import key_rules, operation
from ckpttool._ops.pipeline import Source, name_of, open_source, prepare, without_a_target
from ckpttool._ops.writing import Written, write
from ckpttool._weights.quantized import refuse_quantized, refuse_without_scales
from ckpttool._weights.rules import Keys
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
        force: Replace the output if it exists.
        progress: Show a progress bar.
        **keys: As for `load`.
    """
    rules, spared = key_rules(**keys), tuple(several(keep_dtype))
    need(named("dtype"), dtype is not None, keep_dtype=spared or None)
    cast = None if dtype is None else Cast(dtype_name("dtype", dtype, CAST_DTYPES), spared)
    size = None if max_shard_size is None else byte_count("max_shard_size", max_shard_size)
    destination = Destination(path=path_of(output, "output"), force=force, max_shard_bytes=size)
    folder = None if config_from is None else path_of(config_from, "config_from")
    with (
        open_source(source, rules, config_from=folder) as checkpoint,
        progress_bar(progress) as bar,
    ):
        check_destination(destination, [checkpoint])
        plan = without_a_target(prepare(checkpoint, rules), rules)
        if cast:
            is_cast = set(cast.keys(plan.weights)).__contains__
            refuse_without_scales(plan.stored.entries, plan.weights.entries, is_cast, "a cast")
            refuse_quantized(plan.weights.entries, is_cast, "a cast")
            before, plan = plan.weights.entries, plan.then([cast])
            plan = plan.noting(*underflow_notes(before, plan.weights.entries))
        written, notes = write(plan, destination, [checkpoint], bar)
    return Written(name_of(source), [plan], [*plan.notes, *notes], written, tells_if_clean=False)
