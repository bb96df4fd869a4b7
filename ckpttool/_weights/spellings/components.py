"""The models in a base, and the modules that a LoRA's names stand for in each."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._base.keys import join, leaf, parent
from ckpttool._tensor.lazy import Shape
from ckpttool._weights.spellings.keys import COMPONENTS, USUAL_COMPONENT, UpdateName
from ckpttool._weights.spellings.originals import Successors, original_names
from ckpttool._weights.state_dict import StateDict

TEXT_MODEL = "text_model."  # which transformers 5 leaves out of some CLIP encoders' names

# Other names that files have for a module: the old attention processors', and that of an
# upsampler which is counted as if its block had attention.
_ALSO = (
    (r"\.to_out\.0$", ".to_out"),
    (r"\.([qkv]|out)_proj$", r".to_\1"),
    (r"^(output_blocks\.[0-9]+)\.1\.conv$", r"\1.2.conv"),
)


class Component:
    """One model of a base.

    `name` is empty if nothing says which component it is, and `prefix` if the base is just this.
    """

    def __init__(
        self, name: str, prefix: str, entries: Mapping[str, Any], config: Mapping[str, Any] | None
    ) -> None:
        self.name, self.prefix, self.config = name, prefix, config or {}
        start = f"{prefix}." * bool(prefix)
        self.shapes: dict[str, Shape] = {  # of each module that could have a LoRA
            parent(key[len(start) :]): value.shape
            for key, value in entries.items()
            if key.startswith(start) and leaf(key) == "weight"
            if len(getattr(value, "shape", None) or ()) > 1
        }

    @functools.cached_property
    def originals(self) -> dict[str, Successors]:
        return original_names(self.shapes, self.config)

    @property
    def is_known(self) -> bool:
        """Whether its name settles which part it takes.

        A lone denoiser's does not: Flux's may lie in `unet`, and Wan's two share one prefix.
        """
        return bool(self.prefix or (self.name and not re.match("unet|transformer", self.name)))

    @property
    def is_clip(self) -> bool:
        embedding = "embeddings.token_embedding"
        return embedding in self.shapes or TEXT_MODEL + embedding in self.shapes

    @property
    def is_t5(self) -> bool:
        return "encoder.block.0.layer.0.SelfAttention.q" in self.shapes

    def answers_to(self, prefix: str) -> bool:
        """Whether keys with that prefix are for it. To kohya T5 is third, even as Flux's second."""
        is_third = prefix == "lora_te3" and self.name == "text_encoder_2" and self.is_t5
        return is_third or self.name in COMPONENTS.get(prefix, (prefix,))

    def path(self, module: str) -> str:
        """Return a module's path among the base's keys."""
        return join(self.prefix, module)

    def published(self, module: str) -> str:
        """Return a module's name in a LoRA's file, where CLIP's always have `text_model.`."""
        is_bare = self.is_clip and module.startswith(("encoder.", "embeddings."))
        return TEXT_MODEL * is_bare + module

    def loaded(self, module: str) -> str:
        """Return a module's name once transformers 5 loads it, which flattens `CLIPTextModel`."""
        return module.removeprefix(TEXT_MODEL) if self._is_text_model_alone else module

    @functools.cached_property
    def _is_text_model_alone(self) -> bool:
        return self.is_clip and all(module.startswith(TEXT_MODEL) for module in self.shapes)

    def places(self, layer: UpdateName) -> list[Successors]:
        """Return every place that a layer's name could mean."""
        if not layer.is_flat and layer.path in self.shapes:
            return [Successors((layer.path,))]
        return list(self._by_flat_name.get(_flat(layer.path), ()))

    @functools.cached_property
    def _by_flat_name(self) -> dict[str, dict[Successors, None]]:
        found: dict[str, dict[Successors, None]] = {}
        for name, place in self._names():
            found.setdefault(_flat(name), {})[place] = None
        return found

    def _names(self) -> Iterator[tuple[str, Successors]]:
        own = ((module, Successors((module,))) for module in self.shapes)
        for name, place in (*own, *self.originals.items()):
            yield name, place
            yield from ((re.sub(*rule, name), place) for rule in _ALSO if re.search(rule[0], name))


def _flat(path: str) -> str:
    return path.replace(".", "_").removeprefix("text_model_")


def is_pipeline(base: StateDict) -> bool:
    """Whether these are the weights of a whole pipeline, and not of one selected component."""
    names = base.origin.components if base.origin else {}
    return bool(names) and all(key.partition(".")[0] in names for key in base.entries)


def is_of_diffusers(base: StateDict) -> bool:
    return is_pipeline(base) or "_diffusers_version" in (base.settings() or ())


def components_of(base: StateDict) -> list[Component]:
    if base.origin and is_pipeline(base):
        configs = base.origin.components.items()
        return [Component(name, name, base.entries, config) for name, config in configs]
    return [Component(_name_by_folder(base), "", base.entries, base.settings())]


def _name_by_folder(base: StateDict) -> str:
    """Return the component that a lone model is, if its folder is named as in a pipeline."""
    folders = base.origin.beside.own_folders if base.origin and base.settings() else []
    name = folders[0].without_last_slash().basename if folders else ""
    is_selected = base.origin and name in base.origin.components
    return name if is_selected or re.fullmatch(USUAL_COMPONENT, name) else ""
