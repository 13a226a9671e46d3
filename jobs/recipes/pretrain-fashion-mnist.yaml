# Train a small ViT from new weights on Fashion-MNIST, to a top-1 of 90% in about five minutes on two CPU cores.
#
# Run:        vitrail run pretrain-fashion-mnist.yaml
# Data:       hf download zalando-datasets/fashion_mnist --repo-type dataset --local-dir data/fashion-parquet
#             vitrail pack data/fashion-parquet data/fashion
name: pretrain-fashion-mnist
workers: 2

datasets:   # `keep_seen` scores every image, as the published figures do
  train: {shards: data/fashion/train}
  test: {shards: data/fashion/test, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/4, width: 64, depth: 4, heads: 4, mlp: 256, pre_logits: false}
    train: train
    eval: [test]
    resolution: 28
    epochs: 5.5
    batch_size: 128
    augment: {crop: none, flip: false}
    optimizer:
      {name: muon, lr: 6e-3, momentum: 0.85, betas: [0.9, 0.95], weight_decay: 0.05, schedule: linear, warmup_steps: 50}
