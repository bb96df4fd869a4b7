"""The names of normalization layers' tensors."""

MEAN = "running_mean"
VARIANCE = "running_var"
COUNTER = "num_batches_tracked"
STATISTICS = (MEAN, VARIANCE, COUNTER)
TENSORS = frozenset({"weight", "bias", *STATISTICS})

CENTERED, UNCENTERED = "centered", "RMS"  # whether a norm takes the mean off

HAND_WRITTEN = {"gamma": "weight", "beta": "bias"}
