"""Building the networks that a stage trains, before they are laid out on the workers."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn

from vitrail.errors import UserError, counted
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import build
from vitrail.model.objectives.base import Objective
from vitrail.model.objectives.model import Model
from vitrail.model.training import lora
from vitrail.model.training.tuning import Tuning
from vitrail.pipeline import rng

Trainable = Literal["all", "head", "none"]


def build_backbone(architecture: Architecture, trainable: Trainable = "all", is_trained: bool = False) -> Backbone:
    """Return a network whose tensors are yet to be filled. One that is trained already keeps its batch statistics."""
    backbone = build(architecture)
    backbone.prepare()
    if is_trained or trainable != "all":
        backbone.keeps_statistics = True
    if trainable != "all":
        backbone.requires_grad_(False)
        backbone.head.requires_grad_(trainable == "head")
    return backbone


def tune(backbone: Backbone, tuning: Tuning) -> Backbone:
    """Freeze the parts of a trained network that are not to learn, and give it any adapters. Return it."""
    a, blocks = backbone.architecture, list(backbone.blocks)
    if tuning.train_batch_norm:
        a.require(backbone.norm_layers(), "it has no batch normalisation. Leave out `train_batch_norm`")
        backbone.keeps_statistics = False
    if count := tuning.train_blocks:
        a.require(count <= len(blocks), f"`train_blocks` is {count}, and it has {counted(len(blocks), 'block')}")
        depths = backbone.layer_depths()
        for name, parameter in backbone.network.named_parameters():
            if depths[name] <= len(blocks) - count:
                parameter.requires_grad = False
        blocks = blocks[-count:]
    if tuning.lora:
        head = set(backbone.head.modules())
        layers = [layer for layer in lora.layers_in(blocks or [backbone.network]) if layer not in head]
        a.require(layers, "it has no linear layer or convolution for `lora`")
        backbone.requires_grad_(False)
        backbone.head.requires_grad_(True)
        backbone.skips_unread = False  # that shortcut reads a layer's weight, and would pass its adapter by
        for layer in layers:
            lora.attach(layer, tuning.lora)
    return backbone


def build_model(backbone: Backbone, objective: Objective, sources: Mapping[str, Architecture], seed: int) -> Model:
    """Return the backbone with the objective's own modules, drawn from the seed, and with its frozen sources."""
    for name, parameter in backbone.network.named_parameters():
        if name in objective.frozen_parameters:
            parameter.requires_grad = False
    if not objective.trains_backbone:
        backbone.freeze()
    frozen = {name: build_backbone(architecture).freeze() for name, architecture in sources.items()}
    copies = {}
    if objective.averaged_backbone:
        copies[objective.averaged_backbone] = build_backbone(backbone.architecture).freeze()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.key(seed, "objective")))
        aux_modules = objective.build(backbone, frozen | copies)
    if aux_modules is not None:
        if not isinstance(aux_modules, nn.Module):
            raise UserError(f"`build` must return a torch.nn.ModuleDict or None, not {type(aux_modules).__name__}.")
        if not {backbone, *frozen.values()}.isdisjoint(aux_modules.modules()):
            raise UserError(
                "`build` must return only new modules. The backbone and the sources are in `model` already."
            )
    return Model(backbone, aux_modules, frozen)
