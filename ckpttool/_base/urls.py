"""URLs, and the names that stand for them so that no password or signed query is ever shown.

A URL is swapped for its `hidden` name as it enters the program. Only what sends requests asks for
the `whole` one.
"""

import itertools
import os
import re
from collections.abc import Mapping

HIDDEN = "..."

_START = r"(?:\w+::)*[A-Za-z][\w+.-]+://"
_SECRETS = (
    r"(?i)(?:(?<=http://)|(?<=https://))[^/?#]*(?=@)",  # a token may stand for the user's name
    r"(?<=://)[^/?#:@\[]*:(?![0-9]*(?:[/?#]|$)|:)(?:[^/?#]*|[^@]*)(?=@)",
    r"(?s)(?<=\?).+",
)

_whole: dict[str, str] = {}  # by hidden name


def is_url(name: str) -> bool:
    return "://" in name and bool(re.match(_START, name)) and not os.path.exists(name)


def hidden(name: str) -> str:
    """Return the URL without secrets, as `https://...@host/a.pth?...`, numbered if ambiguous."""
    if re.match(r"(https?|s3|gs):/[^/]", name) and not os.path.lexists(name.partition("/")[0]):
        name = name.replace(":/", "://", 1)  # pathlib has made one slash of the two
    if name in _whole or not is_url(name):
        return name
    shown = name
    for secret in _SECRETS:
        shown = re.sub(secret, HIDDEN, shown)
    if shown == name:
        return name
    last = HIDDEN if shown.endswith(f"?{HIDDEN}") else f"?{HIDDEN}"
    others = (f"{shown.removesuffix(HIDDEN)}{last}{number}" for number in itertools.count(2))
    names = itertools.chain([shown], others)
    return next(one for one in names if _whole.setdefault(one, name) == name)


def without_secrets(word: str) -> str:
    """`hidden`, also for a URL after `--flag=` or `hf:`."""
    if ":/" not in word:
        return word
    start: str = re.findall(r"^(?:--[\w-]+=)?(?:hf:(?!/))?", word)[0]
    return start + hidden(word[len(start) :])


def whole(name: str) -> str:
    return _whole.get(name, name)


def has_lost_its_secret(name: str) -> bool:
    """Whether it is a hidden name that was pasted from another run."""
    return name not in _whole and bool(re.search(r"://\.\.\.@|\?\.\.\.[0-9]*$", name))


def scrubbed(text: str, url: str) -> str:
    """Another program's words about `url`, without its secrets or those of any URL in them."""
    for secret in (found for pattern in _SECRETS for found in re.findall(pattern, url)):
        for part in (secret, *re.split(r"[&=:]", secret)):
            text = text.replace(part, HIDDEN) if len(part) > 5 else text
    return re.sub(r"(?<=://)[^/\s]*(?=@)|(?<=\S\?)\S+", HIDDEN, text)


def known() -> dict[str, str]:
    """What a worker process must `learn` to open the same names."""
    return dict(_whole)


def learn(names: Mapping[str, str]) -> None:
    _whole.update(names)
