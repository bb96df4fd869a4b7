import random
import re

import msgpack
import numpy as np
import pytest
import torch
from torch import nn

import ckpttool
from tests.foreign.layered_files import flax_variables, randomized, small_cnn, write_flax
from tests.foreign.test_keras import IMAGES, ROWS, code_of, squares
from tests.foreign.twins import Net, assert_a_guess, assert_right, gives, refused
from tests.safety.mutation import exercise, mutated

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")


@pytest.fixture
def cnn():
    return randomized(small_cnn())


@pytest.fixture
def write(tmp_path):
    return lambda tree: write_flax(tmp_path / "m.msgpack", tree)


@pytest.mark.parametrize(
    "around",
    [
        lambda own: own,
        lambda own: {"step": np.array(3), **own, "opt_state": {"0": {"mu": own["params"]}}},
        lambda own: {"model": {"step": 3, "params": own, "rng": np.ones(2, "u4")}, "seed": 1},
        lambda own: {"optimizer": {"target": own, "state": {"param_states": own["params"]}}},
    ],
)
def test_the_model_is_found_in_a_training_state(cnn, write, around):
    path = write(around(flax_variables(cnn)))
    state = ckpttool.load(path)
    assert len(state) == len(cnn.state_dict()) - 1  # the counter
    assert torch.equal(next(v for k, v in state.items() if "Dense_0.kernel" in k), cnn[7].weight.T)
    ckpttool.load_into(model := small_cnn(), path, auto=True)
    assert gives(model, IMAGES, cnn(IMAGES))


def test_an_average_beside_the_parameters_must_be_chosen(cnn, write):
    raw, average = flax_variables(small_cnn()), flax_variables(cnn)
    path = write({**average, "params": raw["params"], "ema_params": average["params"]})
    assert code_of(path) == "ambiguous-weights"
    ckpttool.load_into(model := small_cnn(), path, select="ema_params", auto=True)
    assert gives(model, IMAGES, cnn(IMAGES))


def test_a_chunked_array_is_joined(write):
    values = np.arange(70000, dtype="f4")
    chunks = {"1": values[30:], "0": values[:30]}
    chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 7, "1": 10000}, "chunks": chunks}
    state = ckpttool.load(write({"Embed_0": {"embedding": chunked}}))
    assert np.array_equal(state["Embed_0.embedding"], values.reshape(7, -1))


def array(shape, dtype, data):
    return msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("damaged", array([1 << 20, 1 << 20], "float32", b"1234")),
        ("damaged", array([-1, -1], "float32", b"1234")),
        ("unsupported-format", array([4], "int4", b"1234")),
        ("unsupported-format", "PLACEHOLDER://kernel"),
        ("unsupported-format", [1, 2]),
    ],
)
def test_what_is_no_array_is_refused(write, code, value):
    assert code_of(write({"params": {"kernel": value}})) == code


def test_a_file_of_the_wrong_length(cnn, write):
    data = (path := write(flax_variables(cnn))).read_bytes()
    start = b"\x81\xa6params"
    for code, other in [
        ("truncated", data[:-9]),
        ("truncated", start + b"\xc9\x7f\xff\xff\xff\x01"),
        ("damaged", data * 2),
        ("limit", start + b"\xdf\xff\xff\xff\xff"),
        ("limit", start * 1000),
    ]:
        path.write_bytes(other)
        assert code_of(path) == code


def test_mutated_files_end_in_a_result_or_an_error(cnn, write, save, tmp_path):
    data, twin = (path := write(flax_variables(cnn))).read_bytes(), save(cnn.state_dict())
    rng = random.Random(0)
    for _ in range(30):
        path.write_bytes(mutated(data, rng))
        exercise(path, tmp_path, twin)


@pytest.mark.parametrize("name", ["_METADATA", "7/_CHECKPOINT_METADATA", "checkpoint"])
def test_orbax_is_refused_by_name(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write_flax(tmp_path / name, {"w": "PLACEHOLDER://w", "b": np.ones(2)})
    assert code_of(tmp_path) == "unsupported-format"


def test_auto_gives_the_outputs(cnn, write):
    assert_right(small_cnn, write(flax_variables(cnn)), IMAGES, cnn(IMAGES))


def test_a_cell_is_joined_from_its_gates(write):
    def build():
        return Net(lambda m, x: m.rnn(m.table(x))[0], table=nn.Embedding(4, 4), rnn=nn.LSTM(4, 4))

    source, tokens = randomized(build()), torch.tensor([[0, 3], [1, 2], [2, 2]])
    assert_right(build, write(flax_variables(source.children())["params"]), tokens, source(tokens))


def test_names_pair_layers_in_any_order(write):
    def build():
        layers = {name: nn.Linear(4, 4) for name in ("right", "mix", "left")}
        return Net(lambda m, x: m.mix(m.left(x) * m.right(x).tanh()) + m.shift, **layers)

    def with_a_parameter():
        (model := build()).shift = nn.Parameter(torch.zeros(1, 4))
        return model

    source = randomized(with_a_parameter())
    params = flax_variables(dict(source.named_children()))["params"]
    path = write(params | {"shift": source.shift.detach().numpy()})
    assert_right(with_a_parameter, path, ROWS, source(ROWS))


def test_attention_is_packed(write, tmp_path):
    def build(heads=2):
        return Net(lambda m, x: m.mix(x, x, x)[0], mix=nn.MultiheadAttention(4, heads))

    source = randomized(build())
    weight, bias, out_weight, out_bias = (value.numpy() for value in source.state_dict().values())
    params = {
        role: {"kernel": own.T.reshape(4, 2, 2), "bias": shift.reshape(2, 2)}
        for role, own, shift in zip(
            ("query", "key", "value"), np.split(weight, 3), np.split(bias, 3), strict=True
        )
    }
    params["out"] = {"kernel": out_weight.T.reshape(2, 2, 4), "bias": out_bias}
    path = write({"SelfAttention_0": params})
    assert_right(build, path, ROWS, source(ROWS))
    assert refused(lambda: build(heads=1), path)
    ckpttool.convert(build().state_dict(), unordered := tmp_path / "like.safetensors")
    ckpttool.fix(path, tmp_path / "b.pth", like=unordered, auto=True)
    assert ckpttool.diff(tmp_path / "b.pth", source.state_dict()).ok


@pytest.mark.parametrize("names", [("value", "key", "query"), ("mu", "logvar")])
def test_layers_side_by_side_are_a_guess(write, names):
    def build():
        return Net(None, **{name: nn.Linear(4, 4) for name in names})

    causes = refused(build, write(flax_variables(squares(len(names)))))
    assert {cause.certainty for cause in causes} == {"guess"}


def test_numbers_that_another_layer_belies_are_a_guess(write):
    """In `Dense(2)(Dense(4)(Dense(4)(x)))`, the last layer is made first."""

    def build():
        return squares(2).append(nn.Linear(4, 2))

    causes = refused(build, write(flax_variables(list(build())[::-1])))
    assert {cause.certainty for cause in causes} == {"guess"}


@pytest.mark.parametrize("is_set", [False, True])
def test_transpose_kernel_is_a_guess(write, is_set):
    def build():
        return nn.ConvTranspose2d(3, 3, 2)

    variables = flax_variables([source := randomized(build())])
    own = variables["params"]["ConvTranspose_0"]
    own["kernel"] = own["kernel"][::-1, ::-1].swapaxes(2, 3) if is_set else own["kernel"]
    assert_a_guess(build, write(variables), IMAGES, source(IMAGES), is_first_right=not is_set)


def test_a_convolution_before_a_pixel_shuffle_is_a_guess(write):
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 1), nn.PixelShuffle(2))

    source = randomized(build())
    path = write(flax_variables(source))
    assert_a_guess(build, path, IMAGES, source(IMAGES), is_first_right=True)


def test_numbers_that_the_files_order_belies_are_a_guess(write):
    """In `Dense(4)(Dense(4)(x))`, the inner layer is `Dense_1`, and is stored first."""
    source = randomized(squares(2))
    params = flax_variables([source[2], source[0]])["params"]
    path = write({"params": dict(reversed(params.items()))})
    assert_a_guess(lambda: squares(2), path, ROWS, source(ROWS), is_first_right=False)
    source = randomized(squares(12))  # sorted, so that `Dense_10` is before `Dense_2`
    ckpttool.load_into(model := squares(12), write(flax_variables(source)), auto=True)
    assert gives(model, ROWS, source(ROWS))


def test_names_that_may_count_down_are_a_guess(write):
    source = randomized(squares(2))
    path = write(flax_variables({"up2": source[0], "up1": source[2]})["params"])
    assert_a_guess(lambda: squares(2), path, ROWS, source(ROWS), is_first_right=False)


@pytest.mark.parametrize("around", [lambda own: own, lambda own: {"default": own}])
def test_a_dropouts_random_keys_are_left_behind(write, around):
    source = randomized(squares(1))
    rngs = around({"count": np.zeros((), "u4"), "key": np.ones(2, "u4")})
    path = write(flax_variables({"fc": source[0]})["params"] | {"dropout": {"rngs": rngs}})
    assert list(ckpttool.load(path)) == ["fc.kernel", "fc.bias"]
    ckpttool.load_into(model := squares(1), path, auto=True)
    assert gives(model, ROWS, source(ROWS))
    assert "left-behind" in [note.code for note in ckpttool.diff(path, model).notes]


@pytest.mark.parametrize("above", ["", "model"])
def test_params_alone_get_the_hint_that_takes_their_statistics(cnn, write, above):
    variables = flax_variables(cnn)
    path = write({above: variables} if above else variables)
    (cause,) = refused(small_cnn, path, select=f"{above}/params".lstrip("/"))
    select = re.search(r"select=['\"](.*?)['\"]", cause.advice)[1]
    ckpttool.load_into(model := small_cnn(), path, select=select, auto=True)
    assert gives(model, IMAGES, cnn(IMAGES))


@pytest.mark.parametrize("names", [None, ("wide", "narrow", "fc")])
def test_a_converted_file_keeps_its_guesses(write, tmp_path, names):
    def build():
        layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 2, 3), nn.Flatten(), nn.Linear(8, 5)
        return nn.Sequential(*layers)

    source = randomized(build())
    layers = [source[0], source[1], source[3]]
    variables = flax_variables(dict(zip(names, layers, strict=True)) if names else layers)
    ckpttool.convert(write(variables["params"]), path := tmp_path / "m.safetensors")
    assert_a_guess(build, path, IMAGES, source(IMAGES), is_first_right=True)


def test_a_weight_that_is_no_array_is_refused(tmp_path, refusal):
    layer = {"kernel": np.ones((2, 2), "f4"), "bias": b"raw bytes"}
    write_flax(tmp_path / "a.msgpack", {"params": {"Dense_0": layer}})
    assert refusal("fix", "a.msgpack") == "unsupported-value"
