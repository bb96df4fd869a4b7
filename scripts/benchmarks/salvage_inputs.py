"""Makes a save that stopped in its optimizer's state, and a file of just its weights."""

import os

import torch
from inputs import layers

if __name__ == "__main__":
    weights = layers(0)
    moments = {n: {"exp_avg": one} for n, one in enumerate(layers(1, 8).values())}
    torch.save(weights, "salvaged.pth")
    torch.save({"model": weights, "optimizer": {"state": moments, "param_groups": []}}, "cut.pth")
    os.truncate("cut.pth", os.path.getsize("cut.pth") - (40 << 20))
