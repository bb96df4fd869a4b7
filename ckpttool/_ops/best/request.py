"""What `best` is asked to do. This module imports no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpttool._io.output import Destination
from ckpttool._run.job import Job
from ckpttool._weights.rules import KeyRules


class Contest(NamedTuple):
    sources: Sequence[Any]  # oldest first
    rules: KeyRules
    job: Job
    destination: Destination | None
    keeps_container: bool
