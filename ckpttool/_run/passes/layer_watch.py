"""Knowing which layer of a model is running."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ckpttool._base.notes import ignoring_warnings


class LayerWatch:
    """Follows calls of a model's modules. Subclasses act on `entered` and `left`.

    The hooks are global ones: they leave the model as it is, and also see TorchScript modules.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._stack: list[str] = []

    @property
    def current(self) -> str | None:
        """The innermost running layer, or after an exception the one that raised it."""
        return self._stack[-1] if self._stack else None

    def entered(self, name: str, module: nn.Module, args: Any) -> None:
        """A layer is about to run."""

    def left(self, name: str, args: Any, output: Any) -> None:
        """A layer has returned."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._stack.clear()
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave),
            # It is about these hooks, and the user can do nothing about it.
            ignoring_warnings("Using `torch.compile.*global hooks"),
        ):
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        if (name := self._names.get(id(module))) is not None:
            self._stack.append(name)
            self.entered(name, module, args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if (name := self._names.get(id(module))) is not None:
            while self._stack and self._stack.pop() != name:
                pass  # layers whose exception this one caught
            self.left(name, args, output)
