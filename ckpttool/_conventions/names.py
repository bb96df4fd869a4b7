"""The names that wrappers, reparametrizations and common layers put into keys."""

from typing import NamedTuple

# The names that wrappers put into keys.

# The child in which DataParallel, DDP and AveragedModel keep the model. Models have children of
# this name too, so what stands beside it decides.
CHILD = "module"
PARALLEL = "DataParallel/DDP"
AVERAGED = "AveragedModel"
AVERAGED_COUNTER = "n_averaged"

COMPILED = "_orig_mod"
CHECKPOINTED = "_checkpoint_wrapped_module"

# Segment -> wrapper. No model names a child like this, so these go wherever they stand.
TRANSPARENT = {
    COMPILED: "torch.compile",
    CHECKPOINTED: "activation checkpointing",
    "_fsdp_wrapped_module": "FSDP",
}

# Pickled classes that keep the model in CHILD, besides those whose name ends in DataParallel.
AVERAGING_CLASSES = (AVERAGED, "ModelEmaV2", "ModelEmaV3")

# ema-pytorch keeps two models in one flat dict, beside these two buffers.
EMA_PYTORCH_BUFFERS = frozenset({"initted", "step"})
EMA_PYTORCH_MODELS = ("online_model", "ema_model")

# Prefix -> library. The first release left these in the keys, so they go only on request.
LIBRARY_PREFIXES = {
    "_module.": "Opacus",
    "_forward_module.": "Lightning Fabric",
    "_original_module.": "Lightning Fabric",
    "base_model.model.": "PEFT",
}


# The keys under which torch's reparametrizations, LoRA and profilers store things.


class Scheme(NamedTuple):
    """How a tensor `{}` of a module is stored. Schemes of one kind list their keys in one order."""

    kind: str  # the code of its cause, and its name in a recipe
    keys: tuple[str, ...]


SCHEMES = (
    Scheme("weight-norm", ("{}_g", "{}_v")),
    Scheme("weight-norm", ("parametrizations.{}.original0", "parametrizations.{}.original1")),
    Scheme("spectral-norm", ("{}_orig", "{}_u", "{}_v")),
    Scheme(
        "spectral-norm",
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
    ),
    Scheme("pruning", ("{}_orig", "{}_mask")),
    Scheme("parametrization", ("parametrizations.{}.original",)),
)
# Pruning comes first, since it may hold the others' parts.
FOLDABLE = ("pruning", "weight-norm", "spectral-norm")
# The first key of any scheme: how it ends; and the module's prefix, then the tensor's name.
FIRST_KEY_ENDS = ("_g", "_orig", "original", "original0")
FIRST_KEY = r"(.*\.|)(?:parametrizations\.(\w+)\.original0?|(\w+)_(?:g|orig))"

LORA = "lora_"  # is in every key of an adapter
PROFILER_BUFFERS = ("total_ops", "total_params")


# What names usually mean. They prove little, so they count only where structure does not decide.

# Regular expressions for `re.search`.
PARAMETER = r"\.|weight$|bias$"
HEAD = r"head|fc|classifier|logits|output|score|final|last|pred"
SURE_HEAD = r"head|class|cls|logits|score|pred|detect|box|aux"
WHOLE_HEAD = r"(?i)^(heads?|\w+_head|head_[a-z]+|(aux_?)?(classifier|logits)|fc|score|last_linear)$"
SIDE_OUTPUT = r"(?i)aux|pooler|^heads?$|_head$"  # wherever it is declared
AFTER_THE_MODEL = r"^(cls|seq_relationship|projector|predictor)$|^decoder(_|$)"  # if it comes last
BYPASS = r"(?i)shortcut|skip|downsample|resid|branch|adapter|gate|^se$"  # may be declared last
# Parts that only training runs.
FOR_TRAINING = (
    r"(?i)mask_(token|emb)|masked_spec|queue|criterion|(?<![a-z])(loss|metric)|discriminator|teacher"
    r"|decoder_(norm|pos_embed)"  # of a masked autoencoder
)
# What follows a layer's path where torch, bitsandbytes, GPTQ, AWQ, quanto or HQQ quantized it.
QUANTIZED = (  # in a key with a dot put before it
    r"\.(_packed_params|\w*zero_point|qweight|qzeros|SCB|W_q|weight_packed|weight_fake_quant"
    r"|activation_post_process|weight\.(absmax|quant_state|_data))(\.|$)"
)
POSITIONS = r"(?i)(?<!relative_)(pos(ition(al|s)?)?_?(emb|enc)|wpe|embed_positions)"
EMBEDDING = r"emb|wte|wpe|token|shared|vocab"
AVERAGE = r"(?i)(?<![a-z])(ema|swa)(?![a-z])|averag|shadow"
BOOKKEEPING = (
    r"(?i)(?<![a-z])(hyper_?param|hparam|callback|loss|criterion|metric|loops|args|config|cfg)"
    r"|^pytorch_variables\.pth$"  # Stable-Baselines3's
)

OPTIMIZER_SLOTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
)
GENERATOR = r"(?i)rng|random"
GENERATOR_SIZES = (5056, 816, 16)  # bytes of state: the CPU's, and CUDA's old and new ones

# Buffers that hold infinity by design: attention masks, and the ranges of unused observers.
MAY_BE_INFINITE = r"(?i)(mask|masked_bias|attn\.bias|attn_bias|(min|max)_vals?)$"

# What trainers call their counters.
EPOCH = r"(?i)(cur(rent)?_|last_|start_)?epochs?(_?(idx|id|num))?"
STEP = r"(?i)(global_?|cur(rent)?_|train_|num_)?(steps?|iter(ation)?s?|updates)(_num)?"
