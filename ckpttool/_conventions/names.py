"""What names usually mean. They prove little, so structure has the first word."""

import re

PARAMETER = re.compile(r"\.|weight$|bias$")
HEAD = re.compile(r"head|fc|classifier|logits|output|score|final|last|pred")
EMBEDDING = re.compile(r"emb|wte|wpe|token|shared|vocab")
AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|averag|shadow", re.IGNORECASE)
BOOKKEEPING = re.compile(
    r"(?<![a-z])(hyper_?param|hparam|callback|loss|criterion|metric|loops|args|config|cfg)",
    re.IGNORECASE,
)

OPTIMIZER_SLOTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
)
GENERATOR = re.compile(r"rng|random", re.IGNORECASE)
GENERATOR_SIZES = (5056, 816, 16)  # bytes of state: the CPU's, and CUDA's old and new ones
