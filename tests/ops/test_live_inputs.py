"""What the library is handed in a notebook: open files, live models, and its own hints."""

import contextlib
import copy
import os
import re
import tarfile
import zipfile

import pytest
import torch
from torch import nn

import ckpttool
from tests.lora.conftest import TOKENS, adapted, llama


def code_of(call, *args, **kwargs):
    with pytest.raises(ckpttool.CheckpointError) as raised:
        call(*args, **kwargs)
    return raised.value.code


@pytest.mark.parametrize("way", ["descriptor", "zip", "tar"])
def test_an_open_file_without_a_path_is_not_replaced(save, tmp_path, way):
    path = save({"model": nn.Linear(2, 2).state_dict(), "epoch": 3})
    with contextlib.ExitStack() as stack:
        if way == "descriptor":
            file = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
        elif way == "zip":
            with zipfile.ZipFile(tmp_path / "all.bin", "w") as archive:
                archive.write(path, "a.pth")
            path = tmp_path / "all.bin"
            file = stack.enter_context(zipfile.ZipFile(path)).open("a.pth")
        else:
            with tarfile.open(tmp_path / "all.bin", "w") as archive:
                archive.add(path, "a.pth")
            path = tmp_path / "all.bin"
            file = stack.enter_context(tarfile.open(path)).extractfile("a.pth")
        before = path.read_bytes()
        assert code_of(ckpttool.fix, file, path, force=True) == "output-is-input"
    assert path.read_bytes() == before


@pytest.mark.parametrize("oddity", ["none", "rslora", "pattern", "merged"])
def test_a_live_peft_model_folds_right_or_is_refused(oddity):
    settings = {"rslora": {"use_rslora": True}, "pattern": {"alpha_pattern": {"q_proj": 2}}}
    tuned, plain = adapted(llama(), **settings.get(oddity, {})), llama()
    if oddity == "merged":
        tuned.merge_adapter()
    if oddity == "none":
        ckpttool.load_into(plain, tuned, fold=True, lora_alpha=7)
    else:
        code = code_of(ckpttool.load_into, plain, tuned, fold=True, lora_alpha=7)
        assert code == "adapter-setting"
        ckpttool.load_into(plain, copy.deepcopy(tuned).merge_and_unload())
    torch.testing.assert_close(plain(TOKENS).logits, tuned(TOKENS).logits)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.mean = torch.zeros(6)

    def forward(self, x):
        y = super().forward(x)
        self.mean.lerp_(y.detach().mean(0), 0.1)
        return y - self.mean


def test_a_plain_tensor_that_a_pass_writes_to_is_put_back():
    old, new, batch = Centred(), Centred(), torch.randn(4, 6)
    ckpttool.port(old, new, batch)
    assert ckpttool.compare(old, new, batch).ok
    assert not old.mean.any() and not new.mean.any()


def test_a_hint_has_the_callers_own_renames_too():
    wanted = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    names = {"0": "net.0", "1": "net.2"}
    source = {names[key[0]] + key[1:]: value for key, value in wanted.state_dict().items()}
    model, batch = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), torch.randn(5, 2)
    with pytest.raises(ckpttool.MismatchError) as raised:
        ckpttool.load_into(model, source, rename={"net": ""})

    pasted = re.findall(r"rename=\{.*\}", str(raised.value))[-1]
    ckpttool.load_into(model, source, **eval(f"dict({pasted})"))

    assert torch.equal(model(batch), wanted(batch))


def test_arguments_of_the_wrong_kind():
    model = nn.Linear(2, 2)
    assert code_of(ckpttool.load, model.state_dict(), rename=["we", "xy"]) == "usage"
    assert code_of(ckpttool.compare, model, model, torch.ones(2), forward="f.py:f") == "usage"
