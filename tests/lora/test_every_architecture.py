"""Each merge is right by its outputs, or refused. `-m sweep` tries all of transformers' models."""

import random
import re
import shutil
import warnings
from collections import Counter

import pytest
import torch

from tests.lora import architectures
from tests.lora.architectures import TASKS, Unfit, logits_of
from tests.lora.conftest import adapted, opened, saved, transformers

pytestmark = pytest.mark.filterwarnings("ignore")

PARTS = 8
# Each of these ties its embedding in a way of its own.
ALWAYS = [("CAUSAL_LM", kind) for kind in ("gpt2", "bert", "mamba", "xlnet", "gemma2")]
ALWAYS += [("CAUSAL_LM", "inkling_text")]  # whose embedding has a norm inside
# The files of these have other keys than their modules, and Dory's head scales its output.
ALWAYS += [("CAUSAL_LM", kind) for kind in ("mixtral", "dory", "exaone")]
ALWAYS += [("SEQ_CLS", "roberta"), ("SEQ_2_SEQ_LM", "t5")]


def agree(ours, theirs):
    return ours.shape == theirs.shape and (ours - theirs).abs().max() < 2e-4 * theirs.abs().max()


def opens_as(folder, task, wanted):
    try:
        return agree(logits_of(opened(folder, TASKS[task][0]), task), wanted)
    except Exception:
        return False


def is_whole_in_its_file(base, adapter, task, wanted):
    """Whether peft itself gets the trained model back."""
    peft = pytest.importorskip("peft")
    try:
        model = peft.PeftModel.from_pretrained(opened(base, TASKS[task][0]), adapter)
        return agree(logits_of(model, task), wanted)
    except Exception:
        return False


def outcomes_of(task, kind, run_cli, work):
    try:
        model = architectures.small_model(task, kind)
        kinds = architectures.adapter_kinds(model)
        base, plain = saved(model, work / "base"), logits_of(model, task)
    except (Unfit, NotImplementedError, KeyError, IndexError, RuntimeError):
        return
    if not opens_as(base, task, plain):
        return
    run_cli("convert", base, f"{work}/copy/")
    yield "copy", "right" if opens_as(work / "copy", task, plain) else "wrong"
    for number, (name, settings) in enumerate(kinds.items()):
        try:
            trained = adapted(model, task_type=task, **settings)
            adapter, wanted = saved(trained, work / f"adapter{number}"), logits_of(trained, task)
        except (Exception, pytest.skip.Exception):
            continue
        out = work / f"out{number}"
        if run_cli("convert", base, f"{out}/", "--lora", adapter, expect=None).exit_code:
            yield name, "wrong" if out.exists() else "refused"
        elif opens_as(out, task, wanted):
            yield name, "right"
        elif is_whole_in_its_file(base, adapter, task, wanted):
            yield name, "wrong"


def sweep(cases, run_cli, tmp_path):
    found = {}
    for task, kind in cases:
        with warnings.catch_warnings(), torch.random.fork_rng():
            own = outcomes_of(task, kind, run_cli, tmp_path / "work")
            found |= {(task, kind, name): outcome for name, outcome in own}
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
    print(Counter(found.values()), "in", len({case[:2] for case in found}), "of", len(cases))
    assert [case for case, outcome in found.items() if outcome == "wrong"] == []
    on_layers = {case: one for case, one in found.items() if re.fullmatch("all|.*experts", case[2])}
    refused = [case for case, outcome in on_layers.items() if outcome == "refused"]
    assert len(refused) <= 0.04 * len(on_layers), refused
    assert Counter(found.values())["right"] > max(0.6 * len(found), 2 * len(cases))


def test_a_sample_of_the_architectures(run_cli, tmp_path):
    transformers()
    sweep([*ALWAYS, *random.Random(0).sample(architectures.registered(), 10)], run_cli, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_every_architecture(run_cli, tmp_path, part):
    transformers()
    sweep(architectures.registered()[part::PARTS], run_cli, tmp_path)
