"""A small model with everything that makes sharding hard, and a way to start ranks."""

import os
import subprocess
import sys

import torch
from torch import nn

TOKENS = torch.tensor([[1, 5, 12, 7], [3, 3, 0, 9]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 21), nn.Linear(21, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """Uneven sizes, a tie, a frozen parameter, buffers, and a tensor with fewer rows than ranks."""

    def __init__(self, *, tied=True):
        super().__init__()
        self.embed = nn.Embedding(13, 6)
        self.blocks = nn.Sequential(Block(), Block())
        self.shift = nn.Parameter(torch.randn(1, 6))
        self.head = nn.Linear(6, 13, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.blocks[0].up.weight.requires_grad_(False)
        self.register_buffer("gain", torch.rand(6) + 0.5)
        self.register_buffer("seen", torch.tensor(2**24 + 1))  # float32 would damage it

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.blocks(x * self.gain.to(x.dtype) + self.shift))


def built(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options)


def run_ranks(module, world, *arguments, env=()):
    """`python -m module RANK WORLD ARGUMENT...`, once for each rank."""
    commands = (
        [sys.executable, "-m", module, *map(str, (rank, world, *arguments))]
        for rank in range(world)
    )
    ranks = [subprocess.Popen(command, env={**os.environ, **dict(env)}) for command in commands]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
