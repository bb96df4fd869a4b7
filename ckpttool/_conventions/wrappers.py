"""The names that wrappers put into keys."""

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
