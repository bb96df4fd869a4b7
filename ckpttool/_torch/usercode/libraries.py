"""Building an architecture of timm or transformers: no weights, no download, no remote code."""

import contextlib
import difflib
import importlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from ckpttool._base.hints import Words, option, phrase
from ckpttool._base.spec import Spec
from ckpttool._base.text import clipped
from ckpttool._torch.usercode.configs import call_with

Builder = Callable[..., Any]

# The dtype goes too, so that every architecture is built in float32.
_LEFT_OUT = ("auto_map", "trust_remote_code", "quantization_config", "dtype", "torch_dtype")


class Refused(Exception):
    """Holds what is wrong with the SPEC, and a hint."""


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ValueError:  # it is imported already, and has no spec
        return True


def _imported(library: str) -> Any:
    if not is_installed(library):
        raise Refused(f"needs {library}, which is not installed", f"pip install {library}")
    return importlib.import_module(library)


def _timm(name: str, spec: Spec) -> Builder:
    timm = _imported("timm")
    if ":" in name or not timm.is_model(name):  # `hf-hub:` would fetch a config
        close = difflib.get_close_matches(name, timm.list_models())
        hint: Words = (
            f"did you mean {' or '.join(close)}?" if close else "timm.list_models() lists them"
        )
        raise Refused("names no architecture of timm's", hint)
    if spec.arguments.get("pretrained") or spec.arguments.get("checkpoint_path"):
        named_as = option(f"{spec.name}_arg", f"model_name={name!r}")
        hint = phrase("to load some, name timm:create_model, and add {}", named_as)
        raise Refused("builds the architecture without weights", hint)
    return lambda **arguments: timm.create_model(name, **{**arguments, "pretrained": False})


def transformers_class(name: str, spec: Spec) -> type | None:
    """The model class that `hf:CLASS` names, unless a folder has that name."""
    is_like_one = name.isidentifier() and name[0].isupper()
    if not is_like_one or os.path.exists(os.path.join(spec.named_in, name)):
        return None
    hf = _imported("transformers")
    found = getattr(hf, name, None)
    if isinstance(found, type) and issubclass(found, hf.PreTrainedModel):
        return found
    close = difflib.get_close_matches(name, [one for one in dir(hf) if "Config" not in one])
    hint = f"did you mean {' or '.join(close)}?" if close else "check the name"
    raise Refused("names no folder, and no model class of transformers", hint)


def _transformers(folder: str, spec: Spec) -> Builder:
    if own := transformers_class(folder, spec):
        make_own: Builder = own
        return offline()(lambda **arguments: call_with(make_own, arguments))
    settings = _settings(folder, spec)
    hf = _imported("transformers")
    kind, names = settings.get("model_type"), settings.get("architectures")
    if kind is None and isinstance(own := settings.get("architecture"), str):
        raise Refused("is a folder of timm's", f"name it as timm:{clipped(own, 80)}")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise Refused(
            f"has the model_type {clipped(repr(kind), 80)}, which this transformers lacks",
            "code that a config names is never run; upgrade transformers, or build the model in "
            "a function of your own, and name that as file.py:function",
        )
    make = hf.AutoModel.from_config  # the bare network, if the config names no class
    if names:
        name = names[0] if isinstance(names, list) else None
        make = getattr(hf, name, None) if isinstance(name, str) else None
        if not isinstance(make, type) or not issubclass(make, hf.PreTrainedModel):
            what = f"names the architecture {clipped(repr(names), 80)}, which transformers lacks"
            raise Refused(what, "correct `architectures` in the config, or remove it")

    def build(**arguments: Any) -> Any:
        with offline():
            config, unused = hf.CONFIG_MAPPING[kind].from_dict(
                json.loads(json.dumps(settings)), return_unused_kwargs=True, **arguments
            )
            if unknown := [name for name in arguments if name in unused]:
                raise Refused(f"has no setting {unknown[0]}", "the arguments change its config")
            return make(config)

    return build


def _settings(folder: str, spec: Spec) -> dict[str, Any]:
    path = os.path.join(spec.named_in, os.path.expanduser(folder))
    path = os.path.join(path, "config.json") if os.path.isdir(path) else path
    try:
        with open(path, "rb") as file:
            settings = json.loads(file.read(1 << 26), object_hook=harmless)
    except OSError:
        hint = "name a local folder with a config.json, as save_pretrained writes one"
        if is_installed("hf"):
            hint += ", or a callable of your module hf"
        raise Refused("names no folder with a config.json", hint) from None
    except (ValueError, RecursionError) as error:
        if not path.endswith(".json"):
            raise Refused("names a file that is no config", "name the model's folder") from None
        what = f"has a config.json that is not JSON: {error}"
        raise Refused(what, "correct or copy it") from None
    if not isinstance(settings, dict):
        raise Refused("has a config.json that is no JSON object", "download or copy it again")
    return settings


def harmless(settings: dict[str, Any]) -> Any:
    """Return a part of a config without the fields that name code: classes, kernels, quantizers."""
    if settings.keys() == {"__float__"}:  # as transformers writes infinity
        return float(str(settings["__float__"]))
    kept = {
        name: value
        for name, value in settings.items()
        if name not in _LEFT_OUT and "implementation" not in name
    }
    return kept | dict.fromkeys(kept.keys() & {"use_pretrained_backbone", "pretrained"}, False)


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """A config may name a backbone on the hub."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


BUILDERS: dict[str, Callable[[str, Spec], Builder]] = {"timm": _timm, "hf": _transformers}
