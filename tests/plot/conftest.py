import pytest
import torch

from tests.models import trained


@pytest.fixture
def run(tmp_path):
    """Nine epochs. The third is cut short, the fifth jumps, and the last two hold NaN."""
    (folder := tmp_path / "run").mkdir()
    model, generator = trained(), torch.Generator().manual_seed(0)
    for epoch in range(1, 10):
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
        model.head.weight.data *= {5: 9, 8: torch.nan}.get(epoch, 1)
        state = {"model": model.state_dict(), "epoch": epoch, "val_loss": 1 / epoch}
        torch.save(state, folder / f"epoch{epoch}.pth")
    (folder / "epoch3.pth").write_bytes((folder / "epoch3.pth").read_bytes()[:900])
    return folder
