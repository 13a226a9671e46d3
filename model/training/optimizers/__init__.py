"""Each optimiser, with the tensors that it keeps for a parameter. The module of its name has its `build`."""

MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
}
