"""The table of optimisers. The module of each one's name has its `update`; this one needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """The facts about an optimiser that settings and planning need."""

    moments: tuple[str, ...]  # the tensors that it keeps for a parameter
    reads: tuple[str, ...]  # which of the settings `betas` and `momentum` it has a use for
    momentum: float = 0.9  # the default
    rest: str | None = None  # if it takes only the blocks' matrices, the optimiser of the other parameters
    relative: bool = False  # with weight decay, it moves a kernel by a share of that kernel's norm

    def state_values(self, parameters: int, block_matrices: int) -> int:
        """Return how many values the moments hold, where `block_matrices` of the `parameters` are in matrices."""
        rest = OPTIMIZERS[self.rest] if self.rest else self
        return len(self.moments) * block_matrices + len(rest.moments) * (parameters - block_matrices)


OPTIMIZERS = {
    "adamw": Kind(("exp_avg", "exp_avg_sq"), ("betas",)),
    "sgd": Kind(("momentum_buffer",), ("momentum",)),
    "lamb": Kind(("exp_avg", "exp_avg_sq"), ("betas",), relative=True),
    "muon": Kind(("momentum_buffer",), ("momentum", "betas"), momentum=0.95, rest="adamw"),
}
