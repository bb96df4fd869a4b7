"""The keys under which torch's reparametrizations, LoRA and profilers store things."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """How a tensor `{}` of a module is stored. Schemes of one name list their keys in one order."""

    name: str
    keys: tuple[str, ...]
    removal: str


_REMOVE = "torch.nn.utils.parametrize.remove_parametrizations"
SCHEMES = (
    Scheme("weight_norm", ("{}_g", "{}_v"), "torch.nn.utils.remove_weight_norm"),
    Scheme(
        "weight_norm", ("parametrizations.{}.original0", "parametrizations.{}.original1"), _REMOVE
    ),
    Scheme("spectral_norm", ("{}_orig", "{}_u", "{}_v"), "torch.nn.utils.remove_spectral_norm"),
    Scheme(
        "spectral_norm",
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
        _REMOVE,
    ),
    Scheme("pruning", ("{}_orig", "{}_mask"), "torch.nn.utils.prune.remove"),
    Scheme("a parametrization", ("parametrizations.{}.original",), _REMOVE),
)
# The first key of any scheme: the module's prefix, then the tensor's name.
FIRST_KEY = r"(.*\.|)(?:parametrizations\.(\w+)\.original0?|(\w+)_(?:g|orig))"

LORA = "lora_"  # is in every key of an adapter
PROFILER_BUFFERS = ("total_ops", "total_params")
