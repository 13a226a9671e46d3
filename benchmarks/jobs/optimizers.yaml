# Muon beside AdamW at equal steps, on the first 20,000 training and 3,000 test images of Fashion-MNIST.
name: optimizers
workers: 1

datasets:
  train: data/small-fashion/train
  test: {shards: data/small-fashion/test, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/7, width: 64, depth: 4, heads: 4, mlp: 256}
    train: train
    eval: [test]
    resolution: 28
    steps: 400
    batch_size: 64
    optimizer: {schedule: cosine, warmup_steps: 40, weight_decay: 0.01}
    augment: {crop: none, flip: false}
    sweep:
      optimizer.name, optimizer.lr: [[adamw, 1e-3], [adamw, 3e-3], [adamw, 1e-2], [muon, 3e-3]]
      seed: [0, 1]
