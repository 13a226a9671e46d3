"""The Vision Transformer, with the paper's equation numbers. n is images, T tokens, D the width."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone, Features, PatchMask, add_branch, branch_scales
from vitrail.model.families.dropout import KEYS, dropout, keys_of
from vitrail.model.families.norms import LayerNorm
from vitrail.model.families.resnet.network import HybridStem


class VisionTransformer(Backbone):
    """A ViT, or a hybrid: a ViT whose patches are cut from a ResNet's feature map."""

    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        self.noise_draws = sum(self._noise_counts(a.patches))
        self.skips_unread = a.pool == "token"  # the last block computes only the class token
        self.class_token = nn.Parameter(torch.empty(1, 1, a.width)) if a.has_class_token else None
        rows = a.tokens if a.class_position else a.patches
        self.positions = nn.Parameter(torch.empty(1, rows, a.width)) if a.positions == "learned" else None
        self.stem = HybridStem(a) if a.family == "hybrid" else nn.Identity()
        self.embedding = PatchEmbedding(a.stem_channels, a.patch_size // a.stem_stride, a.width)
        self.blocks = nn.ModuleList(Block(a, a.pool == "token" and i == a.depth - 1) for i in range(a.depth))
        self.norm = LayerNorm(a.width, a.layer_norm_eps)
        self.pre_logits = nn.Linear(a.width, a.width) if a.pre_logits else None
        self.head = nn.Linear(a.width, a.classes) if a.classes else nn.Identity()

    def features(self, images: Tensor, noise: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        """Return the head's input, [n, D].

        With `keep`, [n, K], only the patches of those numbers, counted row by row, are computed.
        """
        return self._pool(self._encode(self._at_own_size(images), noise, keep, every_token=False))

    def tokens(self, images: Tensor, noise: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        """Return [n, T, D] after the last norm: any class token, then the patches, in the order of `keep`."""
        return self._encode(self._at_own_size(images), noise, keep, every_token=True)

    def forward_features(self, images: Tensor, *, patches: bool = True, mask: PatchMask | None = None) -> Features:
        a = self.architecture
        if patches or mask:
            a.require(not (self.training and a.patch_dropout), "every patch is needed. Leave out `patch_dropout`")
        z = self._encode(images, None, None, every_token=patches, mask=mask)
        if not patches:
            return Features(self._pool(z))
        return Features(self._pool(z), z[:, 1:] if a.has_class_token else z, self._grid(images))

    @property
    def patch_size(self) -> int | None:
        return self.architecture.patch_size if self.architecture.family == "vit" else None

    def _pool(self, z: Tensor) -> Tensor:
        """Return the features [n, D] of the tokens [n, T, D]."""
        pool = self.architecture.pool
        if pool == "token":
            z = z[:, :1]
        elif pool == "patches":
            z = z[:, 1:]
        y = z.mean(1)  # (4)
        return y if self.pre_logits is None else torch.tanh(self.pre_logits(y))

    def _encode(
        self,
        images: Tensor,
        noise: Tensor | None,
        keep: Tensor | None,
        every_token: bool,
        mask: PatchMask | None = None,
    ) -> Tensor:
        """Return [n, T, D] after the last norm. Without `every_token` that may be just the class token."""
        a, patches = self.architecture, math.prod(self._grid(images))
        drop_path_rand, patch_rand, dropout_rand = self.split_noise(images, noise, self._noise_counts(patches))
        if patch_rand is not None and keep is None:
            kept_count = max(1, int(patches * (1 - a.patch_dropout)))
            keep = patch_rand.argsort(dim=1, stable=True)[:, :kept_count]
        # One dropout mask for the embeddings, then three for each block.
        keys = [None] * (1 + 3 * a.depth) if dropout_rand is None else keys_of(dropout_rand).unbind(1)
        z = dropout(self.norm.stream(self.embed(images, keep, mask)), a.dropout, keys[0])
        scales = branch_scales(drop_path_rand, a.stochastic_depth, a.depth, 2, a.uniform_stochastic_depth)
        for i, block in enumerate(self.blocks):
            z = block(z, scales[i], every_token or not self.skips_unread, keys[3 * i + 1 : 3 * i + 4])
        normed: Tensor = self.norm(z)
        return normed

    def embed(self, images: Tensor, keep: Tensor | None = None, mask: PatchMask | None = None) -> Tensor:
        """Return z0 = [class; patches E] + E_pos (1), as [n, T, D]."""
        a, grid = self.architecture, self._grid(images)
        z: Tensor = self.embedding(self.stem(images), keep)
        if mask:
            z = mask.apply(z)
        if self.positions is None:
            table = sincos_positions(a, z.device, grid=grid).to(self.embedding.bias.dtype)
        else:
            table = resize_positions(self.positions, a, grid)[0]
        # `class_slot` has one row if the table has a position for the class token, and otherwise none.
        class_slot, table = table.split([table.shape[0] - grid[0] * grid[1], grid[0] * grid[1]])
        z = z + (table if keep is None else F.embedding(keep, table))
        if self.class_token is None:
            return z
        class_token = self.class_token + class_slot if len(class_slot) else self.class_token
        return torch.cat([class_token.expand(z.shape[0], -1, -1), z], 1)

    def _noise_counts(self, patches: int) -> list[int]:
        """Return the columns of an image's noise for stochastic depth, for patch dropout and for dropout."""
        a = self.architecture
        return [
            2 * a.depth if a.stochastic_depth else 0,
            patches if a.patch_dropout else 0,
            KEYS * (1 + 3 * a.depth) if a.dropout else 0,
        ]

    def _at_own_size(self, images: Tensor) -> Tensor:
        a = self.architecture
        if images.shape[1:] != (3, *a.size):
            raise ValueError(f"{a.name} takes images [n, 3, {a.size[0]}, {a.size[1]}], not {list(images.shape)}")
        return images

    def _grid(self, images: Tensor) -> tuple[int, int]:
        a, (height, width) = self.architecture, images.shape[2:]
        fits = height % a.patch_size == 0 and width % a.patch_size == 0
        a.require(fits, f"patches of {a.patch_size} px do not fill a view of {height} x {width}")
        return height // a.patch_size, width // a.patch_size

    def units(self) -> list[nn.Module]:
        return [*getattr(self.stem, "units", ()), *self.blocks]

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().adapt_state_dict(tensors, source):
            if name == "positions":
                tensor = resize_positions(tensor, source, self.architecture.grid)
            yield name, tensor


class PatchEmbedding(nn.Module):
    """Maps [n, C, H, W] to [n, patches, D]: a convolution whose stride is its size, as one matrix product."""

    def __init__(self, channels: int, patch_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, channels, patch_size, patch_size))
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        side = self.weight.shape[-1]
        patches = images.unflatten(3, (-1, side)).unflatten(2, (-1, side))  # [n, C, rows, side, columns, side]
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)  # [n, rows x columns, C x side x side]
        if keep is not None:
            patches = patches.take_along_dim(keep[:, :, None], 1)
        return F.linear(patches, self.weight.flatten(1), self.bias)


class Block(nn.Module):
    """A transformer block, [n, T, D] to [n, T, D]; or to [n, 1, D] where only the class token is read afterwards."""

    def __init__(self, a: Architecture, class_token_only: bool) -> None:
        super().__init__()
        self.class_token_only = class_token_only
        self.scale1, self.scale2 = (nn.Parameter(torch.empty(a.width)) if a.layer_scale else None for _ in range(2))
        self.norm1 = LayerNorm(a.width, a.layer_norm_eps)
        self.attention = ClassAttention(a) if class_token_only else Attention(a)
        self.norm2 = LayerNorm(a.width, a.layer_norm_eps)
        self.mlp = Mlp(a)
        self.rate = a.dropout

    def forward(
        self,
        z: Tensor,
        scales: Tensor | None = None,
        every_token: bool = False,
        keys: Sequence[Tensor | None] = (None, None, None),  # of dropout: after attention, and after each MLP layer
    ) -> Tensor:
        trunk = z[:, :1] if self.class_token_only and not every_token else z
        # Each branch is computed, given dropout and its layer scale, and added under stochastic depth.
        z = add_branch(trunk, self._scaled(self._attended(z, every_token), self.scale1, keys[0]), scales, 0)  # (2)
        return add_branch(z, self._scaled(self.mlp(self.norm2(z), keys[1]), self.scale2, keys[2]), scales, 1)  # (3)

    def _attended(self, z: Tensor, every_token: bool) -> Tensor:
        """Return attention on the normalised tokens. With `every_token`, a `ClassAttention` computes all rows too."""
        y = self.norm1(z)
        attended: Tensor = Attention.forward(self.attention, y) if every_token else self.attention(y)
        return attended

    def _scaled(self, branch: Tensor, layer_scale: Tensor | None, keys: Tensor | None) -> Tensor:
        """Return a branch after dropout and its layer scale."""
        dropped = dropout(branch, self.rate, keys)
        return dropped if layer_scale is None else dropped * self.norm1.stream(layer_scale)


class Attention(nn.Module):
    """Multi-head self-attention (5 to 8), with h heads of size d."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.heads = a.heads
        self.qkv = nn.Linear(a.width, 3 * a.width)
        self.out = nn.Linear(a.width, a.width)

    def forward(self, z: Tensor) -> Tensor:
        # Splitting before transposing lets the backward pass assemble the gradient of qkv in one copy.
        q, k, v = self.qkv(z).unflatten(2, (3, self.heads, -1)).unbind(2)  # [n, T, h, d] each
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        attended: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return attended


class ClassAttention(Attention):
    """The class token's row of `Attention`, [n, 1, D], without making any token's key or value.

    With one query, q . (K z) = (K' q) . z and sum(a V z) = V sum(a z): each projection is applied once an image, not
    once a token. The keys' bias adds the same to every score, so the softmax cancels it.
    """

    def forward(self, z: Tensor) -> Tensor:
        to_q, to_k, to_v = self.qkv.weight.unflatten(0, (3, self.heads, -1))  # [h, d, D] each
        q_bias, _, v_bias = self.qkv.bias.chunk(3)
        q = F.linear(z[:, 0], to_q.flatten(0, 1), q_bias).unflatten(1, (self.heads, -1))  # [n, h, d]
        probes = torch.einsum("nhd,hdD->nhD", q * q.shape[-1] ** -0.5, to_k)
        z = z.to(probes.dtype)  # autocast would otherwise make, and keep, a copy for each of its two uses
        mixed = torch.softmax(probes @ z.mT, -1) @ z  # [n, h, T] @ [n, T, D]
        values = torch.einsum("nhD,hdD->nhd", mixed, to_v).flatten(1) + v_bias
        attended: Tensor = self.out(values)
        return attended[:, None]


class Mlp(nn.Module):
    """A block's two linear layers, with a GELU and dropout between them: [n, T, D] to [n, T, D]."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.hidden = nn.Linear(a.width, a.mlp)
        self.gelu = nn.GELU("tanh" if a.gelu == "tanh" else "none")
        self.rate = a.dropout
        self.out = nn.Linear(a.mlp, a.width)

    def forward(self, z: Tensor, keys: Tensor | None = None) -> Tensor:
        result: Tensor = self.out(dropout(self.gelu(self.hidden(z)), self.rate, keys))
        return result


def sincos_positions(
    a: Architecture, device: torch.device | None = None, to_the_end: bool = True, grid: tuple[int, int] | None = None
) -> Tensor:
    """Return fixed 2-D positions [rows x columns, D]: sin and cos of the column, then of the row, at D / 4 frequencies.

    big_vision's frequencies go all the way from 1 to 1 / 10,000. MAE's stop one step short.
    """
    rows, columns = grid or a.grid
    count = a.width // 4
    frequencies = 10_000 ** -torch.linspace(0, 1 if to_the_end else 1 - 1 / count, count, device=device)
    angles = torch.arange(max(rows, columns), device=device)[:, None] * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], 1)  # [grid, D / 2]
    return torch.cat([waves[:columns].repeat(rows, 1), waves[:rows].repeat_interleave(columns, 0)], 1)


def resize_positions(positions: Tensor, source: Architecture, grid: tuple[int, int]) -> Tensor:
    """Return [1, T, D] interpolated to so many rows and columns, by the rule that the weights came with."""
    stored_grid = source.grid
    if positions.shape[1] - source.patches not in (0, 1):  # the weights' processor has another size than their table
        stored_grid = (math.isqrt(positions.shape[1]),) * 2
    if grid == stored_grid:
        return positions
    class_slot, patches = positions.split([positions.shape[1] - math.prod(stored_grid), math.prod(stored_grid)], 1)
    resized = F.interpolate(
        patches.unflatten(1, stored_grid).permute(0, 3, 1, 2),
        size=grid,
        mode="bilinear" if source.position_resize == "bilinear" else "bicubic",
        align_corners=source.position_resize == "bilinear",
        antialias=source.position_resize == "antialiased",
    )
    return torch.cat([class_slot, resized.flatten(2).mT], 1)
