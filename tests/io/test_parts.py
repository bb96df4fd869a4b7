"""A part is not the whole: it can be looked at, but is written or loaded only on request."""

import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from argparse import Namespace

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

import ckpttool
from ckpttool._io import local
from tests.models import Net, trained
from tests.oracle import CAN_SCRIPT, assert_identical, pasted, stock_load


@pytest.fixture
def only_on_request(run_cli, tmp_path):
    """Insist on the refusal and on its way past. Returns the hint."""

    def check(source, code):
        assert code in run_cli("inspect", source, "--json").codes
        error = run_cli("fix", source, "-o", "out.pth", "--json", expect=2).json["error"]
        assert error["code"] == code and not (tmp_path / "out.pth").exists()
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load(source)
        assert caught.value.code == code
        said = run_cli(
            "fix", source, "-o", "out.pth", *pasted(error["hint"], "--allow", 1), "--json"
        )
        assert code in said.codes and not said.json["result"]["clean"]
        (tmp_path / "out.pth").unlink()
        return error["hint"]

    return check


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        torch.save(content, path)
    return path


def state(seed=0):
    return trained(seed).state_dict()


@pytest.mark.parametrize(
    "name", ["model-00001-of-00002.safetensors", "pytorch_model_2-of-3.bin", "net.1_of_4.pt"]
)
def test_a_shard_by_its_name(name, only_on_request, tmp_path):
    only_on_request(put(tmp_path / name, state()), "one-shard")


def test_a_shard_by_the_index_beside_it(only_on_request, fixed, tmp_path):
    whole = state()
    shard_of = {key: f"{key.partition('.')[0]}.safetensors" for key in whole}
    for name in set(shard_of.values()):
        put(tmp_path / "m" / name, {k: v for k, v in whole.items() if shard_of[k] == name})
    (tmp_path / "m/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    hint = only_on_request("m/head.safetensors", "one-shard")
    assert_identical(fixed(pasted(hint.replace(", ", " "), "folder", 1)[1]), whole, ordered=False)


@pytest.mark.parametrize(
    "name",
    ["epoch-3-of-10.pth", "fold_1_of_5.pth", "model-00001-of-00001.safetensors", "net_rank0.pt"],
)
def test_ordinary_names_take_no_flag(name, fixed, tmp_path):
    assert_identical(fixed(put(tmp_path / name, state())), state(), ordered=False)


def test_a_model_that_the_shard_fills_settles_it(tmp_path):
    source, model = put(tmp_path / "model-00001-of-00002.safetensors", state()), Net()
    assert ckpttool.load_into(model, source).ok
    assert_identical(model.state_dict(), state())
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(Net(blocks=3), source, strict=False)
    assert caught.value.code == "one-shard"


@pytest.mark.parametrize("setting", ["tensor_model_parallel_size", "pipeline_model_parallel_size"])
def test_megatrons_settings_say_how_many_ranks_there_were(
    setting, only_on_request, fixed, tmp_path
):
    file = tmp_path / "iter_0000100/mp_rank_00/model_optim_rng.pt"
    put(file, {"args": Namespace(**{setting: 2}), "model": state()})
    for source in (file, file.parent, file.parent.parent):
        only_on_request(source, "one-rank")
    put(file, {"args": Namespace(**{setting: 1}), "model": state()})
    assert_identical(fixed(file.parent), state())


@pytest.mark.parametrize(
    "name", ["mp_rank_00/model_weights.ckpt", "last-model_part-0.pt", "layer_01-model_00-states.pt"]
)
def test_a_ranks_name_with_no_count(name, only_on_request, tmp_path):
    only_on_request(put(tmp_path / name, state()), "last-rank-unknown")


@pytest.mark.parametrize("name", ["net_rank{}.pt", "rank_{}/net.pt", "tp{}.safetensors"])
def test_ranks_files_are_whole_only_if_they_are_copies(name, only_on_request, fixed, tmp_path):
    first = put(tmp_path / name.format(0), state())
    put(tmp_path / name.format(1), state() | {"norm.running_mean": torch.ones(6)})  # as DDP has it
    assert_identical(fixed(first), state(), ordered=False)
    put(tmp_path / name.format(1), state(1))
    only_on_request(first, "one-rank")


def test_the_rank_of_a_lora_is_no_process(fixed, tmp_path):
    put(tmp_path / "net_rank16.pt", state(1))
    assert_identical(fixed(put(tmp_path / "net_rank8.pt", state())), state())


@pytest.mark.parametrize(
    "part",
    [
        {"_fsdp_wrapped_module._flat_param": torch.ones(30)},
        {"a.weight": torch.ones(12), "b.weight": torch.ones(0), "c.weight": torch.ones(2, 2)},
        {"a.weight": torch.ones(12), "a.bias": torch.ones(3)},
        {"model.embed_tokens.weight": torch.ones(30), "model.norm.weight": torch.ones(4)},
    ],
)
def test_flat_slices(part, only_on_request, tmp_path):
    only_on_request(put(tmp_path / "a.pth", {"model": part}), "one-rank")


def test_layers_whose_weight_is_a_vector_take_no_flag(fixed, tmp_path):
    model = nn.Sequential(nn.PReLU(), nn.LayerNorm(3), nn.RMSNorm(3), nn.Embedding(0, 3))
    assert_identical(fixed(put(tmp_path / "a.pth", model.state_dict())), model.state_dict())


def legacy(value, file):
    torch.save(value, file, _use_new_zipfile_serialization=False)


def as_tar(value, file):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("model.safetensors")
        member.size = len(body := save(value))
        archive.addfile(member, io.BytesIO(body))
    file.write(data.getvalue())


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("write", [torch.save, legacy, pickle.dump, as_tar])
def test_several_saves_in_one_file(write, count, only_on_request, fixed, tmp_path):
    with open(tmp_path / "my run.pth", "wb") as file:
        for seed in range(count):
            write(state(seed), file)
    hint = only_on_request("my run.pth", "several-saves")
    assert_identical(fixed("my run.pth", "--allow", "several-saves"), state(), ordered=False)
    subprocess.run(re.findall("`(.*)`", hint)[0], shell=True, check=True)
    assert_identical(fixed("last-save.pth"), state(count - 1), ordered=False)


@pytest.mark.parametrize("write", [torch.save, legacy, pickle.dump])
def test_what_follows_a_save_matters_only_if_it_may_be_weights(write, fixed, refusal, tmp_path):
    def followed_by(more):
        with open(tmp_path / "a.pth", "wb") as file:
            write(state(), file)
            file.write(more)
        return "a.pth"

    for harmless in (b"\n", bytes(300), pickle.dumps({"epoch": 3})):
        assert_identical(fixed(followed_by(harmless)), state())
    write(state(1), later := io.BytesIO())
    assert refusal("fix", followed_by(later.getvalue()[:900])) == "several-saves"


def test_a_tar_that_ends_between_members(refusal, tmp_path):
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(put(tmp_path / "first.pth", state()), "first.pth")
        cut = archive.offset
        archive.add(put(tmp_path / "model.pth", state(1)), "model.pth")
    os.truncate(tmp_path / "m.tar", cut)
    assert refusal("fix", "m.tar") == "truncated"


@pytest.mark.parametrize(
    "real",
    ["net/pytorch_model.bin", "a/b/last.ckpt", "weights.th", "net_G", "model-00002-of-00002.bin"],
)
def test_a_stray_file_is_not_the_folders_model(real, only_on_request, tmp_path):
    put(tmp_path / "run/value_head.safetensors", {"weight": torch.ones(1, 6)})
    put(tmp_path / "run" / real, state())
    hint = only_on_request("run", "unread-weights")
    assert (tmp_path / pasted(hint, "such as", 2)[2]).exists()


def test_nor_where_the_model_is_in_a_format_that_is_not_read(only_on_request, tmp_path):
    put(tmp_path / "run/statistics.pt", {"mean": torch.ones(3)})
    (tmp_path / "run/model.gguf").write_bytes(b"GGUF" + bytes(40))
    only_on_request("run", "unread-weights")


@pytest.mark.parametrize("name", ["model.safetensors", "best.pt"])
def test_what_holds_no_other_weights_takes_no_flag(name, fixed, tmp_path):
    put(tmp_path / "run" / name, state())
    put(tmp_path / "run/optimizer.pt", {"state": {0: {"exp_avg": torch.ones(3)}}})
    put(tmp_path / "run/logs/scores.pkl", {"loss": [0.5, 0.25]})
    (tmp_path / "run/notes").write_text("a good run")
    (tmp_path / "run/events.out.tfevents.1").write_bytes(b"\x18\0\0")
    os.mkfifo(tmp_path / "run/pipe")
    assert_identical(fixed("run"), state(), ordered=False)


def test_beside_an_index_only_copies_of_the_model_pass(run_cli, only_on_request, fixed, tmp_path):
    run_cli("convert", put(tmp_path / "a.pth", state()), "m", "--max-shard-size", "600B")
    for copy in ("consolidated.safetensors", "checkpoint-5/model.safetensors"):
        put(tmp_path / "m" / copy, state(1))
    assert_identical(fixed("m"), state(), ordered=False)
    put(tmp_path / "m/mm_projector.bin", {"weight": torch.ones(2, 6)})
    only_on_request("m", "unread-weights")


def test_an_adapter_is_no_copy_of_the_model_beside_it(only_on_request, tmp_path):
    put(tmp_path / "m/model.safetensors", state())
    put(tmp_path / "m/adapter_model.bin", {"head.lora_A.weight": torch.ones(1, 6)})
    only_on_request("m", "unread-weights")


def test_the_modules_of_a_sentence_transformer_are_part_of_it(fixed, tmp_path):
    put(tmp_path / "m/model.safetensors", state())
    put(tmp_path / "m/2_Dense/model.safetensors", nn.Linear(3, 2).state_dict())
    (tmp_path / "m/modules.json").write_text('[{"path": ""}]')
    assert set(fixed("m")) == {*state(), "2_Dense.weight", "2_Dense.bias"}


def test_arrays_of_objects_may_be_weights_and_text_is_not(only_on_request, fixed, tmp_path):
    np.savez(tmp_path / "a.npz", weight=np.ones(3), names=np.array(["cat", "dog"]))
    assert list(fixed("a.npz")) == ["weight"]
    np.savez(tmp_path / "a.npz", weight=np.ones(3), more={"bias": np.ones(3)})
    only_on_request("a.npz", "arrays-left-out")


def test_a_pickled_modules_hooks(only_on_request, fixed, tmp_path):
    normed = nn.utils.spectral_norm(nn.Linear(3, 3))
    assert_identical(fixed(put(tmp_path / "a.pth", normed)), normed.state_dict())
    normed._state_dict_hooks[-1] = print
    only_on_request(put(tmp_path / "a.pth", normed), "shaped-by-code")


def test_an_unzipped_checkpoint_opens(fixed, refusal, run_cli, tmp_path):
    zipfile.ZipFile(put(tmp_path / "m.pth", {"model": state()})).extractall(tmp_path / "unpacked")
    for source in ("unpacked", "unpacked/m", "unpacked/m/", "unpacked/m/data.pkl"):
        assert_identical(fixed(source), state())
    shutil.make_archive(tmp_path / "again", "gztar", tmp_path / "unpacked")
    assert_identical(fixed("again.tar.gz"), state())
    assert refusal("fix", "unpacked", "-o", "unpacked/m/data/0", "--force") == "output-is-input"
    os.truncate(tmp_path / "unpacked/m/data/0", 8)
    assert refusal("inspect", "unpacked") == "damaged"
    (tmp_path / "unpacked/m/data/0").unlink()
    assert refusal("inspect", "unpacked") == "damaged"


@pytest.mark.skipif(not CAN_SCRIPT, reason="this torch cannot make TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_so_does_unzipped_torchscript(fixed, tmp_path):
    torch.jit.script(trained()).save(str(tmp_path / "m.pt"))
    zipfile.ZipFile(tmp_path / "m.pt").extractall(tmp_path / "unpacked")
    assert_identical(fixed("unpacked"), state())


def test_a_member_in_a_hint_stays_text(run_cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for number in range(300):
            archive.writestr(f"$(date) {number}.safetensors", save({"w": torch.ones(1)}))
    hint = run_cli("inspect", "m.zip", "--json", expect=2).json["error"]["hint"]
    echo = f"{shlex.quote(sys.executable)} -c 'import sys; print(sys.argv[2])' "
    member = subprocess.check_output(echo + hint[hint.index("--select") :], shell=True, text=True)
    run_cli("fix", "m.zip", "--select", member.strip())
    assert list(stock_load("m.fixed.pth")) == ["w"]


@pytest.mark.parametrize("moment", ["00002-of", "config.json"])
def test_a_folder_that_is_swapped_while_it_is_read(moment, run_cli, refusal, monkeypatch, tmp_path):
    for seed, name in enumerate(("old", "new")):
        run_cli(
            "convert", put(tmp_path / f"{name}.pth", state(seed)), name, "--max-shard-size", "600B"
        )
        (tmp_path / name / "config.json").write_text(json.dumps({"seed": seed}))
    real = local.LocalPath.open

    def swapping(place):
        if moment in place.name and os.path.exists("new"):
            os.rename("old", "gone"), os.rename("new", "old")
        return real(place)

    monkeypatch.setattr(local.LocalPath, "open", swapping)
    assert refusal("convert", "old", "out/") == "input-changed"


def test_weights_in_a_later_save_are_named(refusal, tmp_path):
    with open(tmp_path / "a.pth", "wb") as file:
        torch.save({"epoch": 3}, file, _use_new_zipfile_serialization=False)
        torch.save({"fc.weight": torch.ones(2)}, file, _use_new_zipfile_serialization=False)
    assert refusal("fix", "a.pth") == "several-saves"
