import gzip
import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import ckpttool
from tests.foreign.layered_files import arrays_of, in_keras, randomized, small_cnn, write_keras
from tests.foreign.twins import Net, assert_a_guess, assert_right, gives, refused

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")

NAMES = ["m.h5", "m.weights.h5", "m.keras"]
IMAGES, ROWS = torch.randn(2, 3, 6, 6), torch.randn(2, 4)
BIAS = "layers/dense/vars/1"


@pytest.fixture
def cnn():
    return randomized(small_cnn())


@pytest.fixture
def edited(cnn, tmp_path):
    """A Keras 3 file, open for a change, without its first Dense layer's bias."""
    with h5py.File(write_keras(tmp_path / "m.weights.h5", cnn), "r+") as file:
        del file[BIAS]
        yield file


def test_a_heap_of_zeros_is_damage_and_no_endless_loop(tmp_path, run_process):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.attrs["layer_names"] = ["dense"]
    data = bytearray(path.read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 64] = bytes(64)
    path.write_bytes(data)
    assert run_process("inspect", path, "--json", expect=2).error == "damaged"


def code_of(path):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load(path)
    return caught.value.code


def squares(count):
    return nn.Sequential(*(one for _ in range(count) for one in (nn.Linear(4, 4), nn.Tanh())))


@pytest.mark.parametrize(
    ("name", "key"),
    [("m.h5", "dense.dense.kernel"), *((name, "layers.dense.vars.0") for name in NAMES[1:])],
)
def test_values_come_as_stored_without_the_optimizers(cnn, run_cli, tmp_path, name, key):
    path = write_keras(tmp_path / name, cnn)
    assert "left-behind" in run_cli("fix", name, "--json").codes
    for state in (ckpttool.load(path), torch.load(tmp_path / "m.fixed.pth")):
        assert torch.equal(state[key], cnn[7].weight.T)
        assert len(state) == len(cnn.state_dict()) - 1  # the counter
    assert run_cli("inspect", name, "--json").json["result"]["format"] == "keras"


def test_no_keras_file_is_written(cnn, refusal, tmp_path):
    write_keras(tmp_path / "m.keras", cnn)
    assert refusal("fix", "m.keras", "-o", "x.keras") == "unsupported-format"
    assert refusal("convert", "m.keras", "x.h5") == "unsupported-format"
    assert refusal("fix", "m.keras", "--keep-container") == "usage"


@pytest.mark.parametrize(
    ("dtype", "options"), [(">f4", {}), ("<f2", {"compression": "gzip", "chunks": (2, 3)})]
)
def test_arrays_in_other_forms(edited, tmp_path, dtype, options):
    values = np.arange(35).reshape(5, 7)
    edited.create_dataset(BIAS, data=values.astype(dtype), **options)
    bits = torch.arange(4).bfloat16().view(torch.int16).numpy()
    edited.create_dataset("vars/0", data=bits.view("V2")).attrs["dtype"] = "bfloat16"
    edited.close()
    state = ckpttool.load(tmp_path / "m.weights.h5")
    assert state["layers.dense.vars.1"].tolist() == values.tolist()
    assert state["vars.0"].dtype == torch.bfloat16 and state["vars.0"].tolist() == [0, 1, 2, 3]


def virtual(file, other):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource(other, BIAS, (4,))
    file.create_virtual_dataset(BIAS, layout)


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("bad-index", lambda file, other: file.update({BIAS: h5py.ExternalLink(other, BIAS)})),
        ("bad-index", lambda file, other: file.update({"more": h5py.ExternalLink(other, "/")})),
        ("bad-index",
         lambda file, other: file.create_dataset(BIAS, (4,), "f4", external=[(other, 0, 16)])),
        ("bad-index", virtual),
        ("damaged", lambda file, _: file.update({BIAS: file["layers"]})),
        ("damaged", lambda file, _: file.create_dataset(BIAS, (4,), "f4")),
        ("limit", lambda file, _: file.create_dataset(BIAS, (1 << 40,), "f4", chunks=(8,))),
        ("unsupported-format", lambda file, _: file.update({BIAS: "text"})),
    ],
)  # fmt: skip
def test_what_keras_never_writes_is_refused(edited, cnn, tmp_path, code, edit):
    edit(edited, str(write_keras(tmp_path / "other.weights.h5", cnn)))
    edited.close()
    assert code_of(tmp_path / "m.weights.h5") == code


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_cut_short(cnn, tmp_path, name):
    path = write_keras(tmp_path / name, cnn)
    path.write_bytes(path.read_bytes()[:-900])
    assert code_of(path) == "truncated"


def test_a_flipped_bit_in_a_keras_zip_is_found(cnn, tmp_path):
    path, bias = write_keras(tmp_path / "m.keras", cnn), arrays_of(cnn[7])["bias"].tobytes()
    path.write_bytes(path.read_bytes().replace(bias, bytes([bias[0] ^ 1]) + bias[1:]))
    assert code_of(path) == "damaged"


def test_other_hdf5_files_and_shards_are_named(cnn, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["images"] = np.ones((2, 2))
    assert code_of(tmp_path / "data.h5") == "unsupported-format"
    shard = write_keras(tmp_path / "m_00000.weights.h5", cnn)
    (tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {"/vars": shard.name}}))
    assert code_of(tmp_path / "m.weights.json") == "unsupported-format"
    assert code_of(shard) == "one-shard"
    assert ckpttool.load(shard.rename(tmp_path / "epoch_00007.weights.h5"))


def test_a_copy_beside_torchs_weights_is_passed_over_unread(cnn, tmp_path):
    (folder := tmp_path / "model").mkdir()
    torch.save(cnn.state_dict(), folder / "pytorch_model.bin")
    write_keras(folder / "tf_model.h5", cnn)
    (folder / "flax_model.msgpack").write_bytes(b"\x81\xa6params\x80")
    (folder / "config.json").write_text('{"model_type": "cnn"}')
    write_keras(folder / "model.keras", cnn)
    packed = shutil.make_archive(tmp_path / "model", "zip", folder)
    code = (
        "import sys, ckpttool; [ckpttool.convert(one, 'out.pth', force=True) for one in "
        "sys.argv[1:]]; print(*{'h5py', 'msgpack'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, folder, packed], cwd=tmp_path)
    assert printed.split() == []


@pytest.mark.parametrize("name", NAMES)
def test_auto_gives_the_outputs(cnn, tmp_path, name):
    assert_right(small_cnn, write_keras(tmp_path / name, cnn), IMAGES, cnn(IMAGES))


def test_other_targets_and_places(cnn, save, tmp_path):
    path = write_keras(tmp_path / "m.keras", cnn)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "folder")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "run/m.keras")
    (tmp_path / "m.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in ("folder", "a.zip", "m.gz"):
        ckpttool.load_into(model := nn.DataParallel(small_cnn()), tmp_path / name, auto=True)
        assert gives(model, IMAGES, cnn(IMAGES))
    ckpttool.fix(path, tmp_path / "b.pth", like=save(small_cnn().state_dict()), auto=True)
    (model := small_cnn()).load_state_dict(torch.load(tmp_path / "b.pth"))
    assert gives(model, IMAGES, cnn(IMAGES))


def test_the_tenth_layer_comes_after_the_second(tmp_path):
    source = randomized(squares(12))
    path = write_keras(tmp_path / "m.weights.h5", source)
    assert_right(lambda: squares(12), path, ROWS, source(ROWS))


def text_net():
    return Net(
        lambda m, x: m.gru(m.lstm(m.table(x))[0])[0],
        table=nn.Embedding(4, 4),
        lstm=nn.LSTM(4, 4),
        gru=nn.GRU(4, 4),
    )


@pytest.mark.parametrize("name", NAMES[:2])
def test_gates_and_tables(tmp_path, name):
    source, tokens = randomized(text_net()), torch.tensor([[0, 3], [1, 2], [2, 2]])
    assert_right(text_net, write_keras(tmp_path / name, source.children()), tokens, source(tokens))


def test_cells_that_compute_otherwise_are_refused(tmp_path):
    layers = list(text_net().children())
    path = write_keras(tmp_path / "m.h5", layers, settings={"recurrent_activation": "hard_sigmoid"})
    assert [(c.code, c.remedy) for c in refused(text_net, path)] == [("other-framework", ())]
    kind, weights, settings = in_keras(layers[2])
    layers[2] = kind, weights | {"bias": weights["bias"][0]}, settings  # reset_after=False
    assert refused(text_net, write_keras(tmp_path / "m.weights.h5", layers))


def flattening():
    return nn.Sequential(nn.Conv2d(3, 4, 5), nn.Flatten(), nn.Linear(16, 16), nn.Linear(16, 2))


def flattening_net(path):
    """A model, and the file of a Keras model that computes the same with its channels last."""
    source = randomized(flattening())
    kind, weights, settings = in_keras(source[2])
    weights["kernel"] = weights["kernel"].reshape(4, 4, 16).swapaxes(0, 1).reshape(16, 16)
    return source, write_keras(path, [*source[:2], (kind, weights, settings), source[3]])


@pytest.mark.parametrize("name", NAMES)
def test_a_flatten_is_a_guess(tmp_path, name):
    source, path = flattening_net(tmp_path / name)
    assert_a_guess(flattening, path, IMAGES, source(IMAGES), is_first_right=False)


def test_the_graph_pairs_norms_and_doubts_branches(tmp_path):
    def build(size=3):
        return Net(
            lambda m, x: m.bn_a(m.a(x)) + m.bn_b(m.b(x)).relu(),
            a=nn.Conv2d(3, 3, 1),
            bn_a=nn.BatchNorm2d(3),
            b=nn.Conv2d(3, 3, size, padding="same"),
            bn_b=nn.BatchNorm2d(3),
        )

    def written(net):
        layers = [nn.Identity(), net.b, net.a, net.bn_b, net.bn_a]
        return write_keras(tmp_path / "m.keras", layers, inputs=[[], [0], [0], [1], [2]])

    source = randomized(build())
    assert_right(build, written(source), IMAGES, source(IMAGES))
    causes = refused(lambda: build(1), written(randomized(build(1))))
    assert all(cause.certainty == "guess" and cause.alternatives for cause in causes)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: {"fc2": nn.Linear(4, 4), "fc1": nn.Linear(4, 4)},
        lambda: {"head": nn.Linear(4, 4), "hidden": nn.Linear(4, 4)},
        lambda: {name: nn.ModuleList(squares(2)[::2]) for name in ("firsts", "seconds")},
    ],
)
def test_an_order_that_names_dispute_is_a_guess(tmp_path, layers):
    count = len(Net(None, **layers()).state_dict()) // 2
    path = write_keras(tmp_path / "m.keras", squares(count))
    assert {cause.certainty for cause in refused(lambda: Net(None, **layers()), path)} == {"guess"}


def test_renaming_alone_does_not_load_a_square_kernel(tmp_path):
    source = randomized(squares(1))
    path = write_keras(tmp_path / "m.keras", source)
    rename = {"layers.dense.vars.0": "0.weight", "layers.dense.vars.1": "0.bias"}
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(squares(1), path, rename=rename)
    ckpttool.load_into(model := squares(1), path, rename=rename, auto=True)
    assert gives(model, ROWS, source(ROWS))


def test_batchnorm_makes_up_for_another_eps(tmp_path):
    source = randomized(nn.Sequential(nn.BatchNorm1d(4, 0.1)))
    model = nn.Sequential(nn.BatchNorm1d(4))
    result = ckpttool.load_into(model, write_keras(tmp_path / "m.keras", source), auto=True)
    assert "other-eps" in [note.code for note in result.notes] and gives(model, ROWS, source(ROWS))


def test_a_recipes_offset_suits_one_eps(tmp_path):
    path, recipe = write_keras(tmp_path / "m.keras", [nn.BatchNorm1d(4, 0.1)]), tmp_path / "r.toml"
    ckpttool.diff(path, nn.BatchNorm1d(4), save_recipe=recipe)
    ckpttool.load_into(nn.BatchNorm1d(4), path, recipe=recipe)
    for eps in (0.1, 0.01):
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load_into(nn.BatchNorm1d(4, eps), path, recipe=recipe)
        assert caught.value.code == "other-settings"


@pytest.mark.parametrize(
    "build", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm1d(4, affine=True)]
)
def test_another_kind_of_norm_is_refused(tmp_path, build):
    path = write_keras(tmp_path / "m.keras", [nn.LayerNorm(4)])
    assert refused(build, path)[0].code == "other-framework"


def normed(eps=1e-5):
    return nn.Sequential(nn.LayerNorm(4, eps))


@pytest.mark.parametrize("name", NAMES)
def test_another_eps_that_nothing_makes_up_for_is_refused(name, tmp_path, run_cli, refusal):
    path = write_keras(tmp_path / name, source := randomized(normed(1e-3)))
    flags = path, "--model", f"{__name__}:normed"
    assert refusal("fix", *flags, "--auto", "-o", "a.pth") == "other-settings"
    said = run_cli("diff", *flags, "--save-recipe", "r", "--json", expect=1)
    assert "other-settings" in said.codes
    assert refusal("fix", *flags, "--recipe", "r", "-o", "a.pth") == "other-settings"
    run_cli("fix", *flags, "--auto", "--allow", "other-settings", "-o", "a.pth")
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(normed(), path, auto=True)
    assert caught.value.code == "other-settings"
    notes = ckpttool.load_into(model := normed(1e-3), path, auto=True).notes
    assert not [note for note in notes if note.code.startswith("other-")]
    assert gives(model, ROWS, source(ROWS))


def test_a_chosen_eps_counts_for_more_than_the_frameworks_default(tmp_path):
    path = write_keras(tmp_path / "m.weights.h5", source := randomized(normed(1e-6)))
    notes = ckpttool.load_into(model := normed(1e-6), path, auto=True).notes
    assert "other-eps" in [note.code for note in notes] and gives(model, ROWS, source(ROWS))


def test_a_new_head_needs_adapt(cnn, tmp_path):
    def build():
        return small_cnn()[:-1].append(nn.Linear(4, 7))

    path = write_keras(tmp_path / "m.keras", cnn)
    assert refused(build, path)
    ckpttool.load_into(model := build(), path, adapt=True)
    assert gives(model[:-1], IMAGES, cnn[:-1](IMAGES))


def test_a_config_is_only_data(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = randomized(squares(2))
    code = {"module": "builtins", "function": pickle.dumps(Touching(), 0).decode(), "layers": 3}
    path = write_keras(tmp_path / "m.keras", [("Lambda", {}, code), *source])
    assert_right(lambda: squares(2), path, ROWS, source(ROWS))
    assert not (tmp_path / "ran").exists()


def test_values_settle_a_flatten(save, tmp_path):
    source, path = flattening_net(tmp_path / "m.keras")
    causes = ckpttool.diff(path, save(source.state_dict())).causes
    assert {cause.certainty for cause in causes} == {"proven"}
    state = ckpttool.load(path, recipe=[step for cause in causes for step in cause.steps])
    assert ckpttool.diff(state, source.state_dict()).ok


def test_advice_against_other_values_is_right_too(cnn, save, tmp_path):
    path, other = write_keras(tmp_path / "m.h5", cnn), save(small_cnn().state_dict())
    ckpttool.diff(path, other, save_recipe=tmp_path / "r.toml")
    ckpttool.load_into(model := small_cnn(), path, recipe=tmp_path / "r.toml")
    assert gives(model, IMAGES, cnn(IMAGES))
