"""All the networks that an objective works with, as one module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.backbone import Backbone
from vitrail.model.objectives.context import StepContext

T = TypeVar("T")


class Model(nn.Module):
    """`model.backbone` is what is trained and saved. `model[name]` is a module that `build` made, or a source."""

    def __init__(
        self, backbone: Backbone, aux_modules: nn.Module | None = None, sources: Mapping[str, Backbone] | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.aux_modules = nn.Module() if aux_modules is None else aux_modules
        self.sources = nn.ModuleDict(sources)  # frozen, and in no checkpoint

    def __getitem__(self, name: str) -> Any:
        return self.sources[name] if name in self.sources else getattr(self.aux_modules, name)

    def forward(self, compute: Callable[..., T], *inputs: Any) -> T:
        """Return `compute(*inputs)`. DDP and FSDP act on a module's forward pass, so every pass goes through here."""
        return compute(*inputs)

    def backbones(self) -> list[Backbone]:
        """Return the backbone, then any others: the objective's own, and the sources."""
        return [module for module in self.modules() if isinstance(module, Backbone)]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for backbone in self.backbones():
            if backbone.is_frozen:
                backbone.eval()
        return self

    @contextmanager
    def keyed_noise(self, context: StepContext) -> Iterator[None]:
        """Within this block the backbone's dropout and stochastic depth are keyed by image, and by call."""
        images, calls = max(1, len(context.rows)), 0

        def draw(rows: int, columns: int) -> Tensor:
            nonlocal calls
            if rows % images:
                raise UserError(f"With dropout or stochastic depth, give the backbone all {images} images, not {rows}.")
            purpose = f"depth/{calls}" if calls else "depth"
            calls += 1
            return context.uniform(purpose, rows // images * columns).reshape(rows, columns)

        self.backbone.draw_noise = draw
        try:
            yield
        finally:
            self.backbone.draw_noise = None
