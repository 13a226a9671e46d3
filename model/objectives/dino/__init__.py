"""Self-distillation with no labels: DINO, with iBOT and KoLeo."""
