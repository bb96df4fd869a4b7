"""Keras' and Flax's files, written with h5py and msgpack from the layers of a torch model."""

import io
import json
import re
import zipfile
from collections import Counter

import h5py
import msgpack
import numpy as np
import torch
from torch import nn

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            value.normal_(0, 0.4, generator=generator)
            value.abs_().add_(0.05) if key.endswith("var") else None
    return model.eval()


def arrays_of(layer):
    return {name: value.numpy() for name, value in layer.state_dict().items()}


def in_keras(layer):
    """A layer's class, its weights by Keras 2's names, and its settings."""
    own = arrays_of(layer)
    bias = {"bias": own["bias"]} if "bias" in own else {}
    if isinstance(layer, nn.Linear):
        return "Dense", {"kernel": own["weight"].T, **bias}, {}
    if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
        kernel = own["weight"].transpose(2, 3, 1, 0)
        if layer.groups > 1:
            kernel = kernel.reshape(*kernel.shape[:2], layer.groups, -1)
            return "DepthwiseConv2D", {"depthwise_kernel": kernel, **bias}, {}
        return "Conv2D" + "Transpose" * layer.transposed, {"kernel": kernel, **bias}, {}
    if isinstance(layer, nn.Embedding):
        return "Embedding", {"embeddings": own["weight"]}, {}
    if isinstance(layer, (*NORMS, nn.LayerNorm)):
        names = "gamma", "beta", "moving_mean", "moving_variance"
        kind = "BatchNormalization" if isinstance(layer, NORMS) else "LayerNormalization"
        return kind, dict(zip(names, own.values(), strict=False)), {"epsilon": layer.eps}
    if isinstance(layer, nn.RNNBase):
        is_gru = isinstance(layer, nn.GRU)
        order = np.arange(len(own["bias_ih_l0"])).reshape(-1, layer.hidden_size)
        order = (order[[1, 0, 2]] if is_gru else order).ravel()
        inputs, state, *biases = (value[order] for value in own.values())
        weights = {"kernel": inputs.T, "recurrent_kernel": state.T}
        return layer.mode, weights | {"bias": np.stack(biases) if is_gru else sum(biases)}, {}
    return {"Flatten": "Flatten"}.get(type(layer).__name__, "Activation"), {}, {}


def write_keras(path, layers, *, inputs=None, settings=None):
    """Write in the format that the suffix names. `inputs` has each layer's, by their numbers."""
    counts, entries, stored = Counter(), [], []
    for number, layer in enumerate(layers):
        kind, weights, own = layer if isinstance(layer, tuple) else in_keras(layer)
        stem = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", kind).lower()
        name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        entries.append({"class_name": kind, "config": {"name": name, **own, **(settings or {})}})
        if inputs:
            callers = [[entries[one]["config"]["name"], 0, 0, {}] for one in inputs[number]]
            entries[-1]["inbound_nodes"] = [callers]
        stored.append((name, weights))
    config = json.dumps({"class_name": "Functional", "config": {"layers": entries}})
    is_old = not path.name.endswith((".keras", ".weights.h5"))
    with h5py.File(data := io.BytesIO(), "w") as file:
        _as_keras_2(file, stored, config) if is_old else _as_keras_3(file, stored)
    if path.suffix == ".keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", config)
            archive.writestr("model.weights.h5", data.getvalue())
    else:
        path.write_bytes(data.getvalue())
    return path


def _as_keras_2(file, stored, config):
    file.attrs["model_config"], home = config, file.create_group("model_weights")
    home.attrs["layer_names"] = [name.encode() for name, _ in stored]
    for name, weights in stored:
        paths = {f"{name}/{leaf}:0": value for leaf, value in weights.items()}
        home.create_group(name).update(paths)
        home[name].attrs["weight_names"] = [path.encode() for path in paths]
    file["optimizer_weights/Adam/dense/kernel/m:0"] = np.ones((4, 4), "f4")


def _as_keras_3(file, stored):
    file.create_group("vars")
    for name, weights in stored:
        own = file.create_group(f"layers/{name}{'/cell' * ('recurrent_kernel' in weights)}/vars")
        own.update({str(number): value for number, value in enumerate(weights.values())})
    state = {"0": np.int64(3), "1": np.float32(0.1), "2": np.ones((4, 4), "f4")}
    file.create_group("optimizer/vars").update(state)


def write_keras_subclass(path, layers, model="towers"):
    """Keras 3's weights of a model of that name. `layers` has each by its group's path."""
    counts = Counter()
    with h5py.File(path, "w") as file:
        file.create_group("vars").attrs["name"] = model
        for group, layer in layers.items():
            kind, weights, _ = in_keras(layer)
            stem = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", kind).lower()
            own = file.create_group(f"{group}/vars")
            own.attrs["name"] = f"{stem}_{counts[stem]}" if counts[stem] else stem
            own.update({str(number): value for number, value in enumerate(weights.values())})
            counts[stem] += 1
    return path


def in_flax(layer):
    """A layer's class, its parameters, and its statistics."""
    own = arrays_of(layer)
    bias = {"bias": own["bias"]} if "bias" in own else {}
    if isinstance(layer, nn.Linear):
        return "Dense", {"kernel": own["weight"].T, **bias}, None
    if isinstance(layer, nn.Conv2d):
        return "Conv", {"kernel": own["weight"].transpose(2, 3, 1, 0), **bias}, None
    if isinstance(layer, nn.ConvTranspose2d):
        kernel = own["weight"].transpose(2, 3, 0, 1)[::-1, ::-1]
        return "ConvTranspose", {"kernel": kernel, **bias}, None
    if isinstance(layer, nn.Embedding):
        return "Embed", {"embedding": own["weight"]}, None
    if isinstance(layer, NORMS):
        statistics = {"mean": own["running_mean"], "var": own["running_var"]}
        return "BatchNorm", {"scale": own["weight"], **bias}, statistics
    if isinstance(layer, nn.LayerNorm):
        return "LayerNorm", {"scale": own["weight"], **bias}, None
    inputs, state, *biases = (np.split(value, 4) for value in own.values())
    gates = {f"i{gate}": {"kernel": inputs[at].T} for at, gate in enumerate("ifgo")}
    for at, gate in enumerate("ifgo"):
        gates[f"h{gate}"] = {"kernel": state[at].T, "bias": biases[0][at] + biases[1][at]}
    return "LSTMCell", gates, None


def flax_variables(layers):
    """A dict of layers gives their names. Those in a list get Flax's own."""
    counts, variables = Counter(), {"params": {}, "batch_stats": {}}
    named = layers.items() if isinstance(layers, dict) else ((None, layer) for layer in layers)
    for name, layer in named:
        if layer.state_dict():
            kind, params, statistics = in_flax(layer)
            name = name or f"{kind}_{counts[kind]}"
            counts[kind] += 1
            variables["params"][name] = params
            variables["batch_stats"] |= {name: statistics} if statistics else {}
    return {part: dict(sorted(own.items())) for part, own in variables.items()}


def write_flax(path, tree):
    def extension(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    path.write_bytes(msgpack.packb(tree, default=extension))
    return path


def small_cnn():
    """No shape shows the order of the first kernel's axes, nor that the first Linear is turned."""
    return nn.Sequential(
        nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3, 1e-3), nn.ReLU(), nn.Conv2d(3, 6, 2, groups=3),
        nn.ConvTranspose2d(6, 4, (2, 3)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4),
        nn.Tanh(), nn.Linear(4, 4), nn.LayerNorm(4, 1e-6), nn.Linear(4, 2),
    )  # fmt: skip


def write_layered_samples(folder):
    model = randomized(small_cnn())
    names = "keras2.h5", "keras3.weights.h5", "keras3.keras"
    paths = [write_keras(folder / name, model) for name in names]
    return [*paths, write_flax(folder / "flax.msgpack", flax_variables(model))]
