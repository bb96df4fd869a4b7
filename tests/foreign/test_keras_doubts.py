"""What a Keras file leaves open: the order of alike layers, and that of a picture's channels."""

import itertools

import pytest
import torch
from torch import nn

import ckpttool
from tests.foreign.layered_files import randomized, write_keras, write_keras_subclass
from tests.foreign.test_keras import IMAGES, NAMES, ROWS, flattening, flattening_net, squares
from tests.foreign.twins import Net, assert_a_guess, gives, refused

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")


def in_turn(*names, declared=None, kind=lambda: nn.Linear(4, 4)):
    """A model whose layers run in the order of `names`."""

    def forward(model, x):
        for name in names:
            x = getattr(model, name)(x).tanh()
        return x

    return Net(forward, **{name: kind() for name in declared or names})


def is_right(model, path, source, x=ROWS):
    ckpttool.load_into(model, path, auto=True)
    return gives(model, x, source(x))


def is_a_guess(build, path):
    return {cause.certainty for cause in refused(build, path)} == {"guess"}


def test_alike_layers_need_a_sign_that_they_run_in_turn(tmp_path):
    source, path = randomized(squares(2)), tmp_path / "m.weights.h5"
    layers = {"layers/dense": source[0], "layers/dense_1": source[2]}
    write_keras_subclass(path, layers)
    assert is_a_guess(lambda: in_turn("user", "movie"), path)
    assert is_a_guess(lambda: in_turn("user", "movie", kind=lambda: squares(1)), path)
    assert is_right(squares(2), path, source) and is_right(in_turn("fc1", "fc2"), path, source)
    sequential = write_keras_subclass(path, layers, "sequential_3")
    for shown in (sequential, write_keras(tmp_path / "m.keras", source)):
        assert is_right(in_turn("user", "movie"), shown, source)


def test_norms_whose_names_a_subclass_lost(tmp_path):
    def build():
        return in_turn("norm1", "norm2", kind=lambda: nn.LayerNorm(4, 1e-3))

    source, path = randomized(build()), tmp_path / "m.weights.h5"
    groups = "layers/layer_normalization", "layers/layer_normalization_1"
    layers = dict(zip(groups, source.children(), strict=True))
    assert is_a_guess(build, write_keras_subclass(path, layers))
    functional = {"layers/input_layer": nn.Identity(), **layers}
    assert is_right(build(), write_keras_subclass(path, functional), source)


def test_layers_that_are_listed_otherwise_than_they_were_made(tmp_path):
    source, path = randomized(squares(2)), tmp_path / "m.weights.h5"
    layers = {"layers/input_layer": nn.Identity(), "layers/dense_1": source[0]}
    write_keras_subclass(path, layers | {"layers/dense": source[2]})
    assert is_a_guess(lambda: squares(2), path)


@pytest.mark.parametrize("name", NAMES)
def test_a_flatten_after_a_norm_of_channels(tmp_path, name):
    def build():
        return nn.Sequential(
            nn.Embedding(9, 4), nn.BatchNorm1d(4, 1e-3), nn.Flatten(), nn.Linear(20, 2)
        )

    assert is_a_guess(build, write_keras(tmp_path / name, randomized(build())))


def test_an_embedding_may_be_the_last_layer(tmp_path):
    source = randomized(squares(2))
    path = write_keras_subclass(
        tmp_path / "m.weights.h5", {"body": source[0], "embedding": source[2]}
    )
    assert is_a_guess(lambda: squares(2), path)


def test_names_settle_what_is_declared_out_of_turn(tmp_path):
    source = randomized(squares(4))
    groups = itertools.product(("encoder", "decoder"), ("dense", "dense_1"))
    layers = {f"{a}/layers/{b}": one for (a, b), one in zip(groups, source[::2], strict=True)}
    model = in_turn("enc", "dec", declared=("dec", "enc"), kind=lambda: squares(2)[:-1])
    assert is_right(model, write_keras_subclass(tmp_path / "m.weights.h5", layers), source)


def test_a_name_without_a_number_is_first_if_it_was_made_first(tmp_path):
    source, path = randomized(squares(3)), tmp_path / "m.weights.h5"
    write_keras_subclass(path, dict(zip(("fc", "fc1", "fc2"), source[::2], strict=True)))
    assert is_right(squares(3), path, source)
    write_keras_subclass(path, dict(zip(("fc1", "fc2", "fc"), source[::2], strict=True)))
    assert is_a_guess(lambda: squares(3), path)


def test_a_layer_that_may_be_declared_early_is_a_guess(tmp_path):
    def build(*names):
        parts = {"norm": nn.LayerNorm(4), "layers": nn.Sequential(nn.LayerNorm(4), *squares(1))}
        return Net(lambda m, x: m.norm(m.layers(x)), **{name: parts[name] for name in names})

    source = randomized(build("layers", "norm"))
    path = write_keras(tmp_path / "m.keras", [*source.layers, source.norm])
    assert is_a_guess(lambda: build("norm", "layers"), path)
    assert is_right(build("layers", "norm"), path, source)
    path = write_keras(path, source := randomized(squares(2)))
    assert is_a_guess(lambda: in_turn("proj", "hidden"), path)
    assert is_right(in_turn("hidden", "proj"), path, source)


def test_the_readings_give_every_order_of_a_few_layers(tmp_path):
    model = in_turn("q", "k", "v")
    path = write_keras(tmp_path / "m.keras", randomized(squares(3)))
    (cause,) = ckpttool.diff(path, model).causes
    swaps = [steps[0].keys for _, steps in cause.alternatives]
    orders = set()
    for chosen in itertools.product((False, True), repeat=len(swaps)):
        keys = list(model.state_dict())
        for moves in itertools.compress(swaps, chosen):
            keys = [moves.get(key, key) for key in keys]
        orders.add(tuple(keys))
    assert len(orders) == 6


def test_the_first_reading_follows_the_models_names(tmp_path):
    def build():
        return in_turn("fc1", "fc2", declared=("fc2", "fc1"))

    path = write_keras(tmp_path / "m.keras", source := randomized(squares(2)))
    assert_a_guess(build, path, ROWS, source(ROWS), is_first_right=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_picture_as_the_output_is_a_guess(tmp_path, name):
    def build():
        return nn.Sequential(nn.Linear(4, 18), nn.Unflatten(1, (3, 2, 3)))

    source = randomized(build())
    kernel, bias = (
        one.unflatten(0, (3, 6)).transpose(0, 1) for one in source.state_dict().values()
    )
    dense = {"kernel": kernel.flatten(0, 1).T.numpy(), "bias": bias.flatten().numpy()}
    layers = [("Dense", dense, {}), ("Reshape", {}, {"target_shape": [2, 3, 3]})]
    path = write_keras(tmp_path / name, layers)
    assert_a_guess(build, path, ROWS, source(ROWS), is_first_right=False)
    ckpttool.load_into(build(), write_keras(path, layers[:1]), auto=True)


def test_a_flatten_of_the_input_is_a_guess_without_a_graph(tmp_path):
    def build(size=18):
        return nn.Sequential(nn.Flatten(), nn.Linear(size, 2))

    path = tmp_path / "m.weights.h5"
    assert is_a_guess(build, write_keras(path, build()))
    ckpttool.load_into(build(), write_keras(path, build()[1:]), auto=True)
    ckpttool.load_into(build(784), write_keras(path, build(784)), auto=True)  # a grey picture


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("name", NAMES[:2])
def test_a_converted_file_is_one_without_a_graph(tmp_path, name, suffix):
    source, path = flattening_net(tmp_path / name)
    ckpttool.convert(path, converted := tmp_path / f"c{suffix}")
    assert_a_guess(flattening, converted, IMAGES, source(IMAGES), is_first_right=False)
    ckpttool.convert(write_keras(path, source := randomized(squares(3))), converted, force=True)
    assert is_right(squares(3), converted, source)
    ckpttool.convert(write_keras(path, [nn.BatchNorm1d(4, 0.1)]), converted, force=True)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(nn.BatchNorm1d(4), converted, auto=True)
    assert caught.value.code == "other-settings"


def test_a_kernel_of_torchs_own_is_not_taken_for_keras(save):
    state = {"fc.kernel": torch.randn(2, 4), "fc.bias": torch.randn(2)}
    causes = ckpttool.diff(save(state), Net(None, fc=nn.Linear(4, 2))).causes
    assert causes and "other-framework" not in {cause.code for cause in causes}


def test_hints_do_not_ask_to_run_the_keras_model(save, tmp_path):
    def hint(path):
        notes = ckpttool.load_into(nn.Sequential(nn.Linear(4, 2)), path, auto=True).notes
        return next(note.hint for note in notes if note.code == "unproven")

    source = Net(None, fc=nn.Linear(4, 2))
    assert "ONNX" in hint(write_keras(tmp_path / "m.keras", source.children()))
    assert "ONNX" not in hint(save(source.state_dict()))


def test_diff_proves_another_eps_and_a_dense_layer_as_a_convolution(tmp_path):
    layers = randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm2d(4, 0.1)))
    path, fixed = write_keras(tmp_path / "m.keras", layers), tmp_path / "fixed.pth"
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    ckpttool.fix(path, fixed, model=model, auto=True)
    (cause,) = ckpttool.diff(path, fixed).causes
    assert cause.certainty == "proven"
    assert ckpttool.diff(ckpttool.load(path, recipe=cause.steps), fixed).ok
