"""What DINO adds to a backbone: the student's heads and mask token, and the teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import initial_tensor
from vitrail.model.objectives.average import update_average


class Head(nn.Module):
    """Features [..., features] to vectors [..., bottleneck]. A logit is such a vector's cosine with a prototype."""

    def __init__(self, features: int, width: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(features, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, bottleneck)
        )
        self.last_layer = nn.Linear(bottleneck, prototypes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        vectors: Tensor = self.layers(features)
        return vectors

    def prototypes(self) -> Tensor:
        """Return [prototypes, bottleneck], each of length 1."""
        return F.normalize(self.last_layer.weight.float(), dim=1)


class DinoModules(nn.Module):
    """`heads` has `image`, and with iBOT `patch`. `teacher` and `teacher_heads` are averages of the student's."""

    def __init__(self, teacher: Backbone, width: int, bottleneck: int, prototypes: int, with_ibot: bool) -> None:
        super().__init__()
        features = {"image": teacher.width} | ({"patch": teacher.token_width} if with_ibot else {})

        def heads() -> nn.ModuleDict:
            return nn.ModuleDict({name: Head(size, width, bottleneck, prototypes) for name, size in features.items()})

        with torch.device("meta"):
            self.heads, self.teacher_heads = heads(), heads().requires_grad_(False)
        self.mask_token = nn.Parameter(torch.zeros(teacher.token_width)) if with_ibot else None
        self.teacher = teacher

    def initialise(self, seed: int) -> None:
        """Draw the heads. The teacher's start as the student's."""
        shapes = {name: tensor.shape for name, tensor in self.heads.state_dict().items()}
        tensors = {name: initial_tensor(f"objective.heads.{name}", shapes[name], seed) for name in shapes}
        self.heads.load_state_dict(tensors, assign=True)
        self.teacher_heads.load_state_dict({name: tensor.clone() for name, tensor in tensors.items()}, assign=True)

    def move_teacher(self, student: Backbone, momentum: float) -> None:
        """Move the teacher and its heads towards the student's."""
        update_average(self.teacher, student, momentum)
        update_average(self.teacher_heads, self.heads, momentum)
