"""Two language models on one text: its tokens, and how far apart their next tokens are."""

import importlib
import os
from typing import Any

import torch

from ckpttool._base.errors import CheckpointError, bad_argument
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import clipped, counted
from ckpttool._run.passes.runner import Runner
from ckpttool._run.verdict.outputs import SCORES, outputs_of
from ckpttool._torch.usercode.specs import describe

_OTHER_WAY = option("input_shape", "input_ids=1,16:int64")


def tokenized(text: str, folders: tuple[str, str]) -> tuple[dict[str, Any], list[Note]]:
    """The batch, if both folders' tokenizers make the same of the text and mean the same by it."""
    ours, theirs = map(_tokenizer, folders)
    first, second = (list(one(text)["input_ids"]) for one in (ours, theirs))
    words = [{number: word for word, number in one.get_vocab().items()} for one in (ours, theirs)]
    both = f"the tokenizers of {folders[0]} and {folders[1]}"
    hint = phrase("copy the right tokenizer's files; {} compares the models alone", _OTHER_WAY)
    if odd := [n for n in words[0].keys() & words[1].keys() if words[0][n] != words[1][n]]:
        meanings = " and ".join(clipped(repr(one[min(odd)]), 40) for one in words)
        message = f"{both} disagree on {counted(len(odd), 'token')}: {min(odd)} is {meanings}"
        raise CheckpointError(message, code="other-tokens", hint=hint)
    if first != second:
        shown = " and ".join(clipped(str(one), 60) for one in (first, second))
        message = f"{both} make other tokens of the text: {shown}"
        raise CheckpointError(message, code="other-tokens", hint=hint)
    if not first:
        raise bad_argument(phrase("the text of {prompt} has no tokens"))
    added = len(words[0].keys() ^ words[1].keys())
    notes = [Note("added-tokens", f"only one of {both} has {counted(added, 'more token')}")]
    return {"input_ids": torch.tensor([first])}, notes if added else []


def _tokenizer(folder: str) -> Any:
    """A model was built from the folder's config, so transformers is there."""
    library = importlib.import_module("transformers")
    hint = phrase("copy its tokenizer's files there, or give {}", _OTHER_WAY)
    try:
        found = library.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # each kind of tokenizer fails in its own way
        message = f"{folder} has no tokenizer that transformers opens: {describe(error)}"
        raise CheckpointError(message, code="no-tokenizer", hint=hint) from None
    files = {"tokenizer_config.json", "tokenizer.json", *found.vocab_files_names.values()}
    if files.isdisjoint(os.listdir(folder)):  # transformers then makes one without words
        raise CheckpointError(f"{folder} has no tokenizer", code="no-tokenizer", hint=hint)
    return found


def with_decoders_input(batch: dict[str, Any], model: Any) -> dict[str, Any]:
    """A model with an encoder and a decoder gets the text in both."""
    has_both = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return {**batch, "decoder_input_ids": batch["input_ids"]} if has_both else batch


def divergence(a: Runner, b: Runner, batch: Any) -> float | None:
    """KL(b || a) in nats, as a mean over the positions. None without logits of one shape."""
    outputs = (one.run(batch) for one in (a, b))
    ours, theirs = (own.get(SCORES, own.get("")) for own in map(outputs_of, outputs))
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    ours, theirs = (one.cpu().double().log_softmax(-1) for one in (ours, theirs))
    terms = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0)
    return float(terms.sum(-1).mean().clamp(min=0))
