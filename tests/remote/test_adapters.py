"""An adapter's config must be found wherever the adapter lies, or the merge is silently wrong."""

import shutil
import tarfile

import pytest
import torch

from tests.lora.conftest import adapted, llama, saved
from tests.oracle import pasted

TOKENS = torch.tensor([[1, 5, 3, 2]])


@pytest.fixture
def is_right(tmp_path, fixed):
    """Saves base/ and adapter/, and judges a merge by peft's own outputs."""
    saved(base := llama(), tmp_path / "base")
    model = adapted(base, target_modules=["q_proj", "v_proj"], alpha_pattern={"v_proj": 1})
    saved(model, tmp_path / "adapter")

    def judge(adapter):
        merged = llama().eval()
        merged.load_state_dict(fixed("base", "--lora", adapter))
        return torch.allclose(merged(TOKENS).logits, model.eval()(TOKENS).logits, atol=1e-5)

    return judge


@pytest.mark.parametrize("lists", [True, False, "only the weights"])
def test_on_a_server(serve, is_right, refusal, lists):
    server, page = serve(lists=lists is True), b'<html><a href="adapter_model.safetensors">get</a>'
    if lists == "only the weights":
        server.meddle = lambda h: (
            h.path == "/adapter/" and h.answer(200, (), len(page)) and h.wfile.write(page)
        )
    url = f"{server.url}/adapter/adapter_model.safetensors"
    assert is_right(url) and len(server.seen) <= 8
    assert (
        refusal("fix", "base", "-o", "x.pth", "--lora", url, "--save-recipe", "r.toml") == "usage"
    )


@pytest.mark.parametrize("beside", ["base", "adapter", "another"])
def test_in_an_archive(is_right, run_cli, tmp_path, beside):
    saved(adapted(llama(), target_modules=["k_proj"]), tmp_path / "another")
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "adapter", "a")
        archive.add(tmp_path / beside, "b")
    if beside != "another":
        assert is_right("all.tar.gz")
        return
    shutil.rmtree(tmp_path / "adapter")
    hint = run_cli("convert", "base", "x.pth", "--lora", "all.tar.gz", "--json", expect=2).json[
        "error"
    ]["hint"]
    run_cli(*pasted(hint.rstrip("`"), "convert", 4))
    assert is_right("adapter")
