"""Measuring the memory that a training step saves for its backward pass."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ckpttool._base.text import byte_size
from ckpttool._run.inputs.batches import Forward, copied, lengths_on_host, tensors_in
from ckpttool._run.passes.failures import raise_unless_the_models_fault
from ckpttool._run.passes.layer_watch import LayerWatch
from ckpttool._run.passes.restoring import restored_afterwards, train_alone
from ckpttool._torch.recording import is_plain
from ckpttool._torch.usercode.specs import describe
from ckpttool._validate.results import Activations, Check, Saved


@dataclass(slots=True)
class _Account:
    type: str
    tensors: int = 0
    input_bytes: int = 0
    by_operation: Counter[str] = field(default_factory=Counter)  # bytes


class _Operations(TorchFunctionMode):
    """Knows the name of the torch function that is running."""

    current = "other"

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.current = getattr(func, "__name__", "other").strip("_")
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.current = "other"  # a custom autograd function, or TorchScript


class _Ledger(LayerWatch):
    """Charges each storage to the first layer that saves it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.accounts: dict[str, _Account] = {}
        self.operations = _Operations()
        # A weak reference keeps a storage's identity from being reused, but not its memory.
        weights = [*model.parameters(), *model.buffers()]
        self._seen = {StorageWeakRef(t.untyped_storage()) for t in weights if is_plain(t)}

    def entered(self, name: str, module: nn.Module, args: Any) -> None:
        account = self.accounts.setdefault(name, _Account(type(module).__name__))
        account.input_bytes += sum(t.nbytes for t in tensors_in(args) if is_plain(t))

    def pack(self, tensor: Tensor) -> None:
        """Count the tensor and let it go, so that a step too large to train can be measured."""
        operation = self.operations.current
        if self.current is not None and is_plain(tensor):
            storage = tensor.untyped_storage()
            if storage.nbytes() and StorageWeakRef(storage) not in self._seen:
                self._seen.add(StorageWeakRef(storage))
                self.accounts[self.current].tensors += 1
                self.accounts[self.current].by_operation[operation] += storage.nbytes()
        self.operations.current = operation


def _unpack(nothing: None) -> NoReturn:
    raise RuntimeError("the model runs a backward pass inside its forward pass")


def measure(
    model: nn.Module, batch: Any, call: Forward, device: torch.device
) -> tuple[Check, Activations | None]:
    """Run one batch in training mode, and count the bytes that each layer keeps for backward."""
    ledger = _Ledger(model)
    hooks = torch.autograd.graph.saved_tensors_hooks(ledger.pack, _unpack)
    try:
        batch = copied(batch, device)
        with restored_afterwards(model), torch.enable_grad(), ledger.watching(), hooks:
            train_alone(model)
            with lengths_on_host(model, device), ledger.operations:
                call(model, batch)
    except (Exception, SystemExit) as error:
        raise_unless_the_models_fault(error)
        return Check("memory", "skipped", f"training mode raised {describe(error)}"), None
    savers = {name: account for name, account in ledger.accounts.items() if account.tensors}
    types: dict[str, list[_Account]] = {account.type: [] for account in savers.values()}
    for account in ledger.accounts.values():
        types.get(account.type, []).append(account)
    by_type = [_row(name, accounts) for name, accounts in types.items()]
    found = Activations(
        by_layer=[_row(name, [account]) for name, account in savers.items()],
        by_type=sorted(by_type, key=lambda row: -row.nbytes),
    )
    return Check("memory", "passed", f"{byte_size(found.nbytes)} saved for backward"), found


def _row(name: str, accounts: Sequence[_Account]) -> Saved:
    by_operation = sum((account.by_operation for account in accounts), Counter[str]())
    return Saved(
        name=name,
        type=accounts[0].type,
        layers=len(accounts),
        tensors=sum(account.tensors for account in accounts),
        nbytes=by_operation.total(),
        input_bytes=sum(account.input_bytes for account in accounts),
        operations=tuple(operation for operation, _ in by_operation.most_common()),
    )
