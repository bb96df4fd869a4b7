"""The ids of a tokenizer's special tokens, which the model's configs repeat."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool._io.folders.beside import Beside
from ckpttool._io.location import Location

ROLES = ("bos", "eos", "pad")


def special_tokens(beside: Beside, folder: Location | None) -> dict[str, str]:
    """For each role that has one, the token's text."""
    files = ("special_tokens_map.json", "tokenizer_config.json")
    named = (beside.settings_in(folder, name) for name in files)
    tokens = ((role, settings.get(f"{role}_token")) for settings in named for role in ROLES)
    texts = ((role, one.get("content") if isinstance(one, dict) else one) for role, one in tokens)
    return {role: text for role, text in texts if isinstance(text, str)}


def new_ids(beside: Beside, new: Location, old: Location | None) -> dict[str, int]:
    """Such as `eos_token_id`, for the tokens in which the `new` tokenizer differs."""
    before = special_tokens(beside, old)
    changed = {r: text for r, text in special_tokens(beside, new).items() if before.get(r) != text}
    found: dict[str, int] = {}
    for vocabulary in _vocabularies(beside, new) if changed else ():
        for role, text in changed.items():
            if type(number := vocabulary.get(text)) is int:
                found.setdefault(f"{role}_token_id", number)
        if len(found) == len(changed):
            break
    return found


def with_ids(settings: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """A generation config with these ids. The old end tokens still end, as under Trainer."""
    changed: dict[str, Any] = dict(ids)
    old = settings.get("eos_token_id")
    ends = [old] if type(old) is int else old if type(old) is list else []
    if (end := ids.get("eos_token_id")) is not None and ends:
        changed["eos_token_id"] = old if end in ends else [end, *ends]
    return {**settings, **changed}


def _vocabularies(beside: Beside, folder: Location) -> Iterator[Mapping[Any, Any]]:
    """Each table from tokens to ids, the smaller ones first."""
    added = beside.settings_in(folder, "tokenizer_config.json").get("added_tokens_decoder")
    pairs = added.items() if isinstance(added, dict) else ()
    yield {str(x.get("content")): int(n) for n, x in pairs if n.isdecimal() and type(x) is dict}
    yield beside.settings_in(folder, "added_tokens.json")
    whole = beside.settings_in(folder, "tokenizer.json")
    entries = whole["added_tokens"] if type(whole.get("added_tokens")) is list else ()
    yield {str(one.get("content")): one.get("id") for one in entries if type(one) is dict}
    words = whole["model"].get("vocab") if type(whole.get("model")) is dict else None
    if isinstance(words, list):  # a unigram model's pairs of a token and its score
        words = {str(one[0]): n for n, one in enumerate(words) if type(one) is list and one}
    yield words if isinstance(words, dict) else beside.settings_in(folder, "vocab.json")
