"""Saving the steps and the advice as a recipe."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool._base.errors import CheckpointError, bad_argument, restated
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.urls import is_url
from ckpttool._base.values import FilePath, is_path, path_of, several
from ckpttool._diff.changes import Cause
from ckpttool._fit.target import Target
from ckpttool._io import atomic, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.output import Destination, check_apart, check_file, check_local
from ckpttool._ops.operation import operation
from ckpttool._weights.plan import Plan
from ckpttool._weights.rules import KeyRules


class RecipeOutput:
    """The file of `--save-recipe`. People edit recipes, so one is replaced only by force."""

    def __init__(
        self,
        destination: Destination,
        inputs: Sequence[Checkpoint],
        rules: KeyRules,
        weights: Destination | None = None,
    ) -> None:
        self._destination, self._rules = destination, rules
        self._name = inputs[0].name if inputs else ""
        path, self._text, self._left = destination.path, "", 0
        self._place = destination.place
        self.folder = os.path.dirname(path)
        if not path or "\0" in path:
            raise bad_argument("the recipe needs a name")
        check_local(path)
        if any(map(is_url, rules.every_adapter)):
            hint = "a file never causes a request; download the adapter, or save no recipe"
            raise bad_argument("a recipe cannot name an adapter that is a URL", hint)
        check_apart([weights, destination] if weights else [])
        check_file(destination, inputs, force=True)
        if path.lower().endswith(suffixes.WEIGHTS):
            raise bad_argument(f"{path} is a name for weights, not for a recipe", "end it in .toml")

    def compose(self, plan: Plan, causes: Sequence[Cause], target: Target | None, b: str) -> None:
        """Make the recipe's text. `plan` must be as it was when the causes were found."""
        from ckpttool._fit import advice

        taken = advice.to_take(causes, adapt=self._rules.repair.adapt)
        title = f"From {os.path.basename(self._name)}{b and f' to {os.path.basename(b)}'}."
        self._left = sum(cause.is_structural for cause in causes) - len(taken)
        self.set_text(advice.as_recipe(plan, causes, target, self._rules, title, self.folder))

    def set_text(self, text: str) -> None:
        """Keep the text for `write`. Raises if the file exists with another text, unless forced."""
        self._text = text
        if os.path.lexists(self._place) and not self._destination.force and not self._is_there():
            error: CheckpointError = atomic.exists(self._destination.path)
            raise restated(error, hint="it may have been edited; delete it, or choose another name")

    def _is_there(self) -> bool:
        with atomic.writing(self._destination.path), open(self._place, "rb") as file:
            return file.read(len(self._text.encode()) + 1) == self._text.encode()

    def write(self) -> Note:
        force = self._destination.force
        if force or not os.path.lexists(self._place):
            with atomic.atomic_file(self._place, force=force) as sink:
                sink.write(self._text.encode())
        message = f"saved the recipe {self._destination.path}"
        if self._left:
            message += "; its comments have what is left to decide"
        return Note(
            "recipe-saved",
            message,
            phrase("{} replays it", option("recipe", self._destination.path)),
        )


@operation()
def save_recipe(steps: Sequence[Mapping[str, Any]], path: FilePath, *, force: bool = False) -> None:
    """Write a recipe's steps as a TOML file, which ``recipe=`` and ``--recipe`` take.

    >>> ckpttool.save_recipe(ckpttool.port(old, new, batch), "old_to_new.toml")

    Args:
        steps: What `port` returns, or the ``steps`` of a diff's causes.
        path: Where to write.
        force: Replace the file if it exists.
    """
    from ckpttool._weights.recipes.files import Section, recipe_from, recipe_text

    if is_path(steps) or not isinstance(steps, Iterable):
        raise bad_argument("save_recipe takes a list of steps first, and then the path")
    recipe = recipe_from(several(steps))
    output = RecipeOutput(Destination(path=path_of(path), force=force), [], KeyRules(recipe=recipe))
    title, sections = "A recipe for ckpttool.", [Section("", recipe.steps)]
    output.set_text(recipe_text(title, sections, is_unproven=False, folder=output.folder))
    output.write()
