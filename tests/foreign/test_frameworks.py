"""Files that real Keras and Flax write, judged by the outputs that those give."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpttool
from tests.foreign.twins import Net, assert_a_guess, assert_right, refused

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

EPS = 1e-3
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 8, 8, 3)).astype("f4")
STEPS = RNG.normal(size=(2, 5, 8)).astype("f4")
ROWS = STEPS[:, 0]
TOKENS = RNG.integers(0, 8, (2, 5))


def for_torch(array):
    tensor = torch.tensor(np.asarray(array))
    return tensor.movedim(-1, 1) if tensor.ndim > 3 else tensor


def random_like(shape, name):
    values = RNG.normal(0, 0.4, shape).astype("f4")
    return abs(values) + 0.05 if "var" in name else values


def pooled(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def attended(m, x):
    q, k, v = (one(x).unflatten(-1, (2, 4)).transpose(1, 2) for one in (m.query, m.key, m.value))
    return m.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def attention_apart():
    return Net(attended, **{name: nn.Linear(8, 8) for name in ("value", "key", "query", "proj")})


def encoder_layers(eps):
    def one():
        return nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True, layer_norm_eps=eps)

    return nn.Sequential(one(), one())


def residual_block(n_in, eps):
    shortcut = nn.Sequential(nn.Conv2d(n_in, 8, 1), nn.BatchNorm2d(8, eps))
    return Net(
        lambda m, x: (m.bn2(m.conv2(m.bn1(m.conv1(x)).relu())) + m.downsample(x)).relu(),
        conv1=nn.Conv2d(n_in, 8, 3, padding=1),
        bn1=nn.BatchNorm2d(8, eps),
        conv2=nn.Conv2d(8, 8, 3, padding=1),
        bn2=nn.BatchNorm2d(8, eps),
        downsample=nn.Identity() if n_in == 8 else shortcut,
    )


def residual_net(eps):
    stem = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, eps)
    blocks = residual_block(4, eps), residual_block(8, eps)
    return pooled(*stem, *blocks, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, eps))


def recurrent(kind, **options):
    return Net(lambda m, x: m.rnn(x)[0], rnn=kind(8, 8, batch_first=True, **options))


def flattening():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Flatten(), nn.BatchNorm1d(144, 1e-3), nn.Linear(144, 5)
    )


def generator():
    return nn.Sequential(nn.Linear(8, 54), nn.Unflatten(1, (6, 3, 3)), nn.Conv2d(6, 2, 2))


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    return keras


def keras_residual(k, x):
    x = k.BatchNormalization()(k.Conv2D(4, 1)(x))
    for has_shortcut in (True, False):
        skip = k.BatchNormalization()(k.Conv2D(8, 1)(x)) if has_shortcut else x
        x = k.ReLU()(k.BatchNormalization()(k.Conv2D(8, 3, padding="same")(x)))
        x = k.BatchNormalization()(k.Conv2D(8, 3, padding="same")(x))
        x = k.ReLU()(k.Add()([x, skip]))
    return k.GlobalAveragePooling2D()(k.BatchNormalization()(k.Conv2D(8, 1)(x)))


def keras_encoder(k, x):
    for _ in range(2):
        x = k.LayerNormalization()(k.Add()([x, k.MultiHeadAttention(2, 4)(x, x)]))
        x = k.LayerNormalization()(k.Add()([x, k.Dense(8)(k.Dense(16, "relu")(x))]))
    return x


def chain(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def keras_nested(k, x):
    import keras

    inner = keras.Sequential([k.Dense(8, "tanh"), k.Dense(8, "tanh")])
    return chain(x, k.Dense(8, "tanh"), inner, k.Dense(8, "tanh"))


def squares(count):
    return nn.Sequential(*(one for _ in range(count) for one in (nn.Linear(8, 8), nn.Tanh())))


ALL = ("m.keras", "m.weights.h5", "m.h5")
WITH_CONFIG = ("m.keras", "m.h5")
# Each has an input, Keras' layers on it, the torch twin, and the files that show enough.
KERAS = {
    "convolutions": (
        IMAGES,
        lambda k, x: chain(
            x, k.Conv2D(4, 3), k.BatchNormalization(), k.PReLU(shared_axes=[1, 2]),
            k.DepthwiseConv2D(2, depth_multiplier=2), k.SeparableConv2D(8, 2, depth_multiplier=2),
            k.Conv2DTranspose(8, 3, 2), k.Conv2D(8, (2, 3), groups=2), k.GroupNormalization(2),
            k.GlobalAveragePooling2D(), k.Dense(8),
        ),
        lambda: pooled(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, EPS), nn.PReLU(4), nn.Conv2d(4, 8, 2, groups=4),
            nn.Conv2d(8, 16, 2, groups=8, bias=False), nn.Conv2d(16, 8, 1),
            nn.ConvTranspose2d(8, 8, 3, 2), nn.Conv2d(8, 8, (2, 3), groups=2),
            nn.GroupNorm(2, 8, EPS),
        ).append(nn.Linear(8, 8)),
        ALL,
    ),
    "one dimension": (
        STEPS,
        lambda k, x: chain(x, k.Conv1D(8, 2), k.Conv1DTranspose(8, 3), k.SeparableConv1D(4, 2)),
        lambda: Net(
            lambda m, x: m.net(x.mT).mT,
            net=nn.Sequential(
                nn.Conv1d(8, 8, 2), nn.ConvTranspose1d(8, 8, 3),
                nn.Conv1d(8, 8, 2, groups=8, bias=False), nn.Conv1d(8, 4, 1),
            ),
        ),
        ALL,
    ),
    "volumes": (
        IMAGES.reshape(2, 4, 4, 4, 3), lambda k, x: k.Conv3D(3, 3)(x), lambda: nn.Conv3d(3, 3, 3),
        ALL,
    ),
    "switched off": (
        ROWS,
        lambda k, x: chain(
            x, k.Dense(8, use_bias=False), k.BatchNormalization(scale=False),
            k.BatchNormalization(center=False, epsilon=0.1), k.LayerNormalization(scale=False),
            k.RMSNormalization(),
        ),
        lambda: nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.LayerNorm(8, EPS),
            nn.RMSNorm(8, 1e-6),
        ),
        WITH_CONFIG,
    ),
    "residual": (IMAGES, keras_residual, lambda: residual_net(EPS), WITH_CONFIG),
    "nested": (ROWS, keras_nested, lambda: squares(4), WITH_CONFIG),
    "text": (
        TOKENS,
        lambda k, x: chain(
            x, k.Embedding(8, 8), k.GRU(8, return_sequences=True),
            k.SimpleRNN(8, return_sequences=True), k.TimeDistributed(k.Dense(8)),
        ),
        lambda: Net(
            lambda m, x: m.fc(m.rnn(m.gru(m.table(x))[0])[0]), table=nn.Embedding(8, 8),
            gru=nn.GRU(8, 8, batch_first=True), rnn=nn.RNN(8, 8, batch_first=True),
            fc=nn.Linear(8, 8),
        ),
        ALL,
    ),
    "both ways": (
        STEPS,
        lambda k, x: chain(
            x, *(k.Bidirectional(k.LSTM(8, return_sequences=True)) for _ in range(3))
        ),
        lambda: recurrent(nn.LSTM, num_layers=3, bidirectional=True),
        ALL,
    ),
    "encoder": (STEPS, keras_encoder, lambda: encoder_layers(EPS), ALL),
    "attention": (STEPS, lambda k, x: k.MultiHeadAttention(2, 4)(x, x), attention_apart, ALL),
}  # fmt: skip


def saved_by_keras(keras, folder, x, layers, names):
    """The model's files, and its input and output as torch has them."""
    start = keras.Input(x.shape[1:], dtype=str(x.dtype).replace("64", "32"))
    model = keras.Model(start, layers(keras.layers, start))
    for weight in model.weights:
        weight.assign(random_like(weight.shape, weight.name).astype(weight.dtype))
    for name in names:
        (model.save_weights if "weights" in name else model.save)(folder / name)
    return [folder / name for name in names], for_torch(x), for_torch(model(x))


@pytest.mark.parametrize("name", KERAS)
def test_keras_layers(keras, tmp_path, name):
    x, layers, build, enough = KERAS[name]
    paths, x, want = saved_by_keras(keras, tmp_path, x, layers, ALL)
    for path in paths:
        try:
            assert_right(build, path, x, want, is_exact=name != "switched off")
        except ckpttool.MismatchError:
            if path.name in enough:
                raise


@pytest.mark.parametrize(
    ("x", "layers", "build"),
    [
        (IMAGES,
         lambda k, x: chain(x, k.Conv2D(4, 3), k.Flatten(), k.BatchNormalization(), k.Dense(5)),
         flattening),
        (IMAGES, lambda k, x: chain(x, k.Flatten(), k.Dense(5)),
         lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 5))),
        (ROWS, lambda k, x: chain(x, k.Dense(54), k.Reshape((3, 3, 6)), k.Conv2D(2, 2)), generator),
    ],
)  # fmt: skip
def test_keras_reshapes_are_guesses(keras, tmp_path, x, layers, build):
    paths, x, want = saved_by_keras(keras, tmp_path, x, layers, ALL)
    for path in paths:
        assert_a_guess(build, path, x, want, is_first_right=False)


@pytest.mark.parametrize(
    ("layers", "build"),
    [
        (lambda k, x: k.GRU(8, reset_after=False)(x), lambda: recurrent(nn.GRU)),
        (lambda k, x: k.LSTM(8, activation="relu")(x), lambda: recurrent(nn.LSTM)),
        (lambda k, x: k.SimpleRNN(8, activation="relu")(x), lambda: recurrent(nn.RNN)),
        (lambda k, x: k.MultiHeadAttention(4, 2)(x, x), lambda: nn.MultiheadAttention(8, 2)),
        (lambda k, x: k.RMSNormalization()(x), lambda: nn.LayerNorm(8, 1e-6)),
        (lambda k, x: k.LayerNormalization(center=False)(x), lambda: nn.RMSNorm(8, EPS)),
        (lambda k, x: k.LayerNormalization(rms_scaling=True)(x), lambda: nn.RMSNorm(8, EPS)),
        (lambda k, x: k.GroupNormalization(2)(x), lambda: nn.InstanceNorm1d(8, EPS, affine=True)),
    ],
)
def test_keras_layers_that_compute_otherwise(keras, tmp_path, layers, build):
    for path in saved_by_keras(keras, tmp_path, STEPS, layers, WITH_CONFIG)[0]:
        assert refused(build, path)[0].code == "other-framework"


def test_keras_branches_without_a_graph(keras, tmp_path):
    def gated(k, x):
        gate, value = k.Dense(8, "sigmoid")(x), k.Dense(8)(x)
        return value * gate

    def build():
        return Net(
            lambda m, x: m.fc1(x).sigmoid() * m.fc2(x), fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 8)
        )

    for path in saved_by_keras(keras, tmp_path, ROWS, gated, ALL)[0]:
        assert {cause.certainty for cause in refused(build, path)} == {"guess"}


def test_keras_subclass_after_training(keras, tmp_path):
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2 = keras.layers.Dense(8, "tanh"), keras.layers.Dense(8, "tanh")
            self.bn, self.out = keras.layers.BatchNormalization(), keras.layers.Dense(3)

        def call(self, x):
            return self.out(self.bn(self.fc2(self.fc1(x))))

    def build():
        return squares(2).extend([nn.BatchNorm1d(8, EPS), nn.Linear(8, 3)])

    model = Classifier()
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(ROWS, ROWS[:, :3], verbose=0)
    model.save(tmp_path / "m.keras")
    assert_right(build, tmp_path / "m.keras", for_torch(ROWS), for_torch(model(ROWS)))


def test_keras_other_files(keras, tmp_path):
    layers = [keras.layers.Dense(64, dtype="bfloat16") for _ in range(3)]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.save(tmp_path / "folder", zipped=False)
    values = [value.float().numpy() for value in ckpttool.load(tmp_path / "folder").values()]
    assert all(map(np.array_equal, values, (one.astype("f4") for one in model.get_weights())))
    assert len(values) == 6
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=1e-5)
    codes = {"m.weights.json": "unsupported-format"}
    paths = list(tmp_path.glob("m*"))
    assert len(paths) > 2
    for path in paths:
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load(path)
        assert caught.value.code == codes.get(path.name, "one-shard")


def flax_residual(k, x):
    class Block(k.Module):
        @k.compact
        def __call__(self, x):
            y = k.relu(k.BatchNorm(True)(k.Conv(8, (3, 3))(x)))
            y = k.BatchNorm(True)(k.Conv(8, (3, 3))(y))
            return k.relu(
                y + (x if x.shape == y.shape else k.BatchNorm(True)(k.Conv(8, (1, 1))(x)))
            )

    x = chain(x, k.Conv(4, (1, 1)), k.BatchNorm(True), Block(), Block(), k.Conv(8, (1, 1)))
    return k.BatchNorm(True)(x).mean((1, 2))


def flax_encoder(k, x):
    for _ in range(2):
        x = k.LayerNorm()(x + k.MultiHeadDotProductAttention(2)(x))
        x = k.LayerNorm()(x + chain(x, k.Dense(16), k.relu, k.Dense(8)))
    return x


FLAX = {
    "convolutions": (
        IMAGES,
        lambda k, x: chain(
            x, k.Conv(4, (3, 3)), k.BatchNorm(True), k.Conv(8, (3, 3), feature_group_count=4),
            k.ConvTranspose(6, (2, 3), (2, 2), "VALID"),
            k.ConvTranspose(4, (3, 3), (2, 2), "VALID", transpose_kernel=True), k.GroupNorm(2),
        ),
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4),
            nn.Conv2d(4, 8, 3, padding=1, groups=4), nn.ConvTranspose2d(8, 6, (2, 3), 2),
            nn.ConvTranspose2d(6, 4, 3, 2), nn.GroupNorm(2, 4, 1e-6),
        ),
    ),
    "residual": (IMAGES, flax_residual, lambda: residual_net(1e-5)),
    "squares": (
        ROWS, lambda k, x: chain(x, *(one for _ in range(12) for one in (k.Dense(8), k.tanh))),
        lambda: squares(12),
    ),
    "text": (
        TOKENS,
        lambda k, x: chain(
            x, k.Embed(8, 8), k.RNN(k.GRUCell(8)), k.RNN(k.SimpleCell(8)), k.RMSNorm()
        ),
        lambda: Net(
            lambda m, x: m.norm(m.rnn(m.gru(m.table(x))[0])[0]), table=nn.Embedding(8, 8),
            gru=nn.GRU(8, 8, batch_first=True), rnn=nn.RNN(8, 8, batch_first=True),
            norm=nn.RMSNorm(8, 1e-6),
        ),
    ),
    "lstm": (
        STEPS, lambda k, x: chain(x, k.RNN(k.LSTMCell(8)), k.RNN(k.LSTMCell(8))),
        lambda: recurrent(nn.LSTM, num_layers=2),
    ),
    "encoder": (STEPS, flax_encoder, lambda: encoder_layers(1e-6)),
    "attention": (STEPS, lambda k, x: k.MultiHeadDotProductAttention(2)(x), attention_apart),
}  # fmt: skip


def saved_by_flax(folder, x, layers):
    """A file with a training state, and the model's input and output as torch has them."""
    import jax
    import optax
    from flax import linen, serialization
    from flax.training.train_state import TrainState

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return layers(linen, x)

    class State(TrainState):
        batch_stats: dict

    shapes = jax.eval_shape(Model().init, jax.random.key(0), x)
    own = jax.tree.map_with_path(lambda path, one: random_like(one.shape, path[-1].key), shapes)
    parts = {"params": own["params"], "batch_stats": own.get("batch_stats", {})}
    state = State.create(apply_fn=None, tx=optax.adam(0.1), **parts)
    (folder / "m.msgpack").write_bytes(serialization.to_bytes(state))
    return folder / "m.msgpack", for_torch(x), for_torch(jax.jit(Model().apply)(own, x))


@pytest.mark.parametrize("name", FLAX)
def test_flax_layers(tmp_path, name):
    x, layers, build = FLAX[name]
    assert_right(build, *saved_by_flax(tmp_path, x, layers))


@pytest.mark.parametrize("is_set", [False, True])
def test_flax_transpose_kernel_is_a_guess(tmp_path, is_set):
    def layers(k, x):
        return k.ConvTranspose(3, (3, 3), (2, 2), "VALID", transpose_kernel=is_set)(x)

    saved = saved_by_flax(tmp_path, IMAGES, layers)
    assert_a_guess(lambda: nn.ConvTranspose2d(3, 3, 3, 2), *saved, is_first_right=not is_set)


def test_flax_flatten_is_a_guess(tmp_path):
    def layers(k, x):
        x = k.Conv(4, (3, 3), padding="VALID")(x).reshape(2, -1)
        return chain(x, k.BatchNorm(True, epsilon=EPS), k.Dense(5))

    assert_a_guess(flattening, *saved_by_flax(tmp_path, IMAGES, layers), is_first_right=False)


def test_flax_nnx_in_chunks(tmp_path, monkeypatch):
    from flax import nnx, serialization

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    )
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    (tmp_path / "m.msgpack").write_bytes(serialization.to_bytes(nnx.state(model).to_pure_dict()))

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, 1e-6), nn.Linear(8, 8))

    assert_right(build, tmp_path / "m.msgpack", for_torch(ROWS), for_torch(model(ROWS)))


def test_orbax_is_refused_by_name(tmp_path):
    from orbax import checkpoint

    with checkpoint.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=checkpoint.args.StandardSave({"w": ROWS}))
    for path in (tmp_path, tmp_path / "3", tmp_path / "3/default"):
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load(path)
        assert caught.value.code == "unsupported-format"
