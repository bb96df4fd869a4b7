"""What the paths in a Keras file say: a layer's class, its author's name for it, and its turn."""

import re

from ckpttool._base.keys import is_index, join, leaf
from ckpttool._fit.foreign.layered import layouts
from ckpttool._io.foreign.keras_file import KerasCheckpoint

# Keras' own classes, in snake case, and what this module calls each.
_CLASSES = {
    r"dense": "dense",
    r"conv(olution)?[123]d": "conv",
    r"conv(olution)?[123]d_transpose": "transposed",
    r"depthwise_conv[12]d": "depthwise",
    r"separable_conv(olution)?[12]d": "separable",
    r"embedding": "embedding",
    r"(sync_)?batch_normalization(_v[12])?": "batch_norm",
    r"(layer|group|instance)_normalization": "norm",
    r"rms_normalization": "rms_norm",
    r"((forward|backward)_)?(lstm|gru|simple_rnn)(_cell)?": "recurrent",
    r"p_re_lu": "slope",
    r"multi_head_attention|grouped_query_attention": "attention",
    r"normalization|einsum_dense|(conv_lstm|cu_dnn|locally_connected)\w*": "other",
}
_CONTAINERS = r"layers|cell|vars|sequential|functional|model|bidirectional|time_distributed|rnn"
ROLES = r"_?(?:(query|key|value)|(?:attention_)?(out)put)(_dense)?"


def class_of(name: str) -> str | None:
    """Which of Keras' classes a name is that of, such as `conv2d_3`."""
    name = re.sub(r"(_[0-9]+)+$", "", name)
    return next((kind for own, kind in _CLASSES.items() if re.fullmatch(own, name)), None)


def path_and_name(
    stored: str, stated: str, file: KerasCheckpoint, *, is_attention: bool
) -> tuple[str, str]:
    """`layers.dense_1` has the path `xdense_1`, and as its name the one that its author gave.

    That is the `stated` one of its config, unless the file has it beside the weights.
    """
    path, name, texts = [], [], stored.split(".")
    role = re.fullmatch(ROLES, texts[-1]) if is_attention else None
    for at, text in enumerate(texts[:-1] if role else texts):
        if file.is_listed and at and text == texts[0]:
            continue
        stem, number = stem_and_number(text)
        own, is_by_class = text, not file.is_listed and at > 0 and texts[at - 1] == "layers"
        if is_by_class:
            own = file.layer_names.get(".".join(texts[: at + 1]), "")
            own = own or (stated if at == len(texts) - 1 else "")
            own = "" if stem_and_number(own)[0] == stem else own
        if not is_by_class and _comes_before_its_namesakes(".".join(texts[: at + 1]), file):
            path.append(f"{text}0")
        else:
            is_numbered = is_by_class or _is_generated(text)
            path.append(layouts.numbered(stem, number) if is_numbered else text)
        if text.startswith("backward_"):
            name.append("reverse")
        elif own and not _is_generated(own) and not text.startswith("forward_"):
            name.append(own)
    if role:
        return ".".join([*path, role[1] or role[2]]), ".".join(
            [*(name or ["attention"]), role[1] or role[2]]
        )
    return ".".join(path), ".".join(name)


def stem_and_number(name: str) -> tuple[str, int]:
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if stem and is_index(number) else (name, 0)


def _is_generated(name: str) -> bool:
    return bool(class_of(name) or re.fullmatch(rf"({_CONTAINERS})(_[0-9]+)*", name))


def _comes_before_its_namesakes(path: str, file: KerasCheckpoint) -> bool:
    """Whether an attribute such as `dense` was made before `dense1`, and so is not last."""
    names = file.layer_names
    others = [names[own] for own in (f"{path}1", f"{path}2") if own in names]
    stem, number = stem_and_number(names.get(path, ""))
    made = map(stem_and_number, others)
    return bool(others) and all(kind == stem and number < later for kind, later in made)


def numbering(path: str, file: KerasCheckpoint) -> dict[int, str]:
    """What the order of each model's layers along a path stands for, if there is no graph.

    Only a Sequential's is that of running. A subclass keeps the attributes that sort after `layers`
    under that name, without their own, and in the order in which it declared them.
    """
    texts = path.split(".")
    if file.is_listed:
        return {0: layouts.AS_DECLARED}
    found = {}
    for at in (at for at, text in enumerate(texts) if text == "layers"):
        model = ".".join(texts[:at])
        names = leaf(model), file.layer_names.get(model, "")
        if any(stem_and_number(name)[0] == "sequential" for name in names):
            found[at + 1] = layouts.AS_RUN
        elif join(model, "layers.input_layer") not in file.layer_names:  # a Functional has that
            found[at + 1] = layouts.AS_DECLARED
    return found
