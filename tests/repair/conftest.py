import copy
import sys
import types

import pytest
from safetensors.torch import save_file

import ckpttool
from tests.oracle import assert_identical, snapshot, stock_load
from tests.repair.zoo import same_outputs


class Trial:
    """A trained model's file, and a new model. Each way to mend it is right, wrong or refused."""

    def __init__(self, run_cli, path, old, new, x):
        self.run_cli, self.path, self.old, self.x = run_cli, path, old, x
        self.new, self._initial = new, copy.deepcopy(new.state_dict())
        self.target = "--model", "target:build"

    def _outcome(self, state=None):
        if state is not None:
            self.new.load_state_dict(state, strict=True)
        is_right = same_outputs(self.new, self.old, self.x)
        self.new.load_state_dict(self._initial)
        return "right" if is_right else "wrong"

    def causes(self, *flags):
        said = self.run_cli("diff", self.path, *self.target, *flags, "--json", expect=None).json
        return said["result"]["causes"]

    def summary(self):
        return [(cause["code"], cause["certainty"]) for cause in self.causes()]

    def loaded(self, **options):
        before = snapshot(self.new)
        try:
            self.result = ckpttool.load_into(self.new, self.path, **options)
        except ckpttool.MismatchError:
            assert_identical(self.new.state_dict(), before)
            return "refused"
        return self._outcome()

    def fixed(self, *flags):
        output = self.path.with_name("out.pth")
        output.unlink(missing_ok=True)
        self.said = self.run_cli("fix", self.path, *flags, "-o", output, "--json", expect=None).json
        assert self.said["error"] is None and output.exists() == self.said["ok"], self.said
        return self._outcome(stock_load(output)) if self.said["ok"] else "refused"

    def fixed_notes(self, *flags):
        return self.run_cli("fix", self.path, *self.target, *flags, "--dry-run", "--json").json[
            "notes"
        ]

    def pasted(self):
        """Paste every flag that loses nothing, until no more come."""
        flags = []
        while (outcome := self.fixed(*self.target, *flags)) == "refused" and len(flags) < 2000:
            causes = self.said["result"]["diff"]["causes"]
            if not (more := [w for c in causes if not c["lossy"] for w in c["flags"]]):
                break
            flags += more
        return outcome

    def with_lossy_flags(self, *flags):
        """Paste every flag. What does not fill the whole model is `partial`."""
        output = self.path.with_name("out.pth")
        command = "fix", self.path, *self.target, "-o", output, "--force", "--json"
        for _ in range(4):
            said = self.run_cli(*command, *flags, expect=None).json
            assert said["error"] is None, (flags, said["error"])
            if said["ok"]:
                state = stock_load(output)
                return self._outcome(state) if state.keys() == self._initial.keys() else "partial"
            if not (more := [w for c in said["result"]["diff"]["causes"] for w in c["flags"]]):
                break
            flags = *flags, *more
        return "refused"

    def with_steps(self):
        return self.loaded(recipe=[s for c in self.causes() if not c["lossy"] for s in c["steps"]])

    def replayed(self):
        recipe = self.path.with_name("saved.toml")
        recipe.unlink(missing_ok=True)
        self.causes("--save-recipe", recipe)
        return self.loaded(recipe=recipe)

    def every_way(self):
        """The outcome on which `auto`, the steps and the recipe agree.

        The flags must give it too, unless a remedy has a step that no flag can say.
        """
        ways = (
            self.loaded(auto=True),
            self.fixed(*self.target, "--auto"),
            self.with_steps(),
            self.replayed(),
        )
        assert len(set(ways)) == 1, ways
        steps = [s for c in self.causes() if not c["lossy"] and not c["flags"] for s in c["steps"]]
        needs_a_recipe = any(step.keys().isdisjoint(("rename", "exclude")) for step in steps)
        assert self.pasted() == ("refused" if needs_a_recipe else ways[0])
        return ways[0]


@pytest.fixture
def trial(run_cli, save, tmp_path, monkeypatch):
    def make(old, new, x, *, is_sorted=False, state=None):
        module = types.SimpleNamespace(build=lambda: new, __spec__=None)
        monkeypatch.setitem(sys.modules, "target", module)
        state = old.state_dict() if state is None else state
        if is_sorted:
            path = tmp_path / "a.safetensors"
            save_file({key: value.clone().contiguous() for key, value in state.items()}, path)
        return Trial(run_cli, path if is_sorted else save(state), old, new, x)

    return make
