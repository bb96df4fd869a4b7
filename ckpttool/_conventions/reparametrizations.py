"""The keys under which torch's reparametrizations, LoRA and profilers store things."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """How a tensor `{}` of a module is stored. Schemes of one kind list their keys in one order."""

    kind: str  # the code of its cause, and its name in a recipe
    keys: tuple[str, ...]


SCHEMES = (
    Scheme("weight-norm", ("{}_g", "{}_v")),
    Scheme("weight-norm", ("parametrizations.{}.original0", "parametrizations.{}.original1")),
    Scheme("spectral-norm", ("{}_orig", "{}_u", "{}_v")),
    Scheme(
        "spectral-norm",
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
    ),
    Scheme("pruning", ("{}_orig", "{}_mask")),
    Scheme("parametrization", ("parametrizations.{}.original",)),
)
FOLDABLE = (
    "pruning",
    "weight-norm",
    "spectral-norm",
)  # pruning first: it may hold the others' parts
# The first key of any scheme: how it ends; and the module's prefix, then the tensor's name.
FIRST_KEY_ENDS = ("_g", "_orig", "original", "original0")
FIRST_KEY = r"(.*\.|)(?:parametrizations\.(\w+)\.original0?|(\w+)_(?:g|orig))"

LORA = "lora_"  # is in every key of an adapter
PROFILER_BUFFERS = ("total_ops", "total_params")
