# Train ViT-S/16 on ImageNet in 90 epochs: big_vision's plain baseline, and the cheapest check of a cluster.
#
# Run:        vitrail run baseline-vit-s16.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  76.5% top-1. Not reproduced here.
name: baseline-vit-s16

datasets:   # `keep_seen` scores every image, as the published figures do
  i1k-train: {shards: data/imagenet-1k, split: train, slice: [0, 0.99]}
  holdout: {shards: data/imagenet-1k, split: train, slice: [0.99, 1], keep_seen: true}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-S/16, pool: mean, positions: sincos}
    train: i1k-train
    eval: [holdout, i1k-val]
    eval_resize: center
    eval_every: 2500
    epochs: 90
    batch_size: 1024
    micro_batch_size: 256
    augment: {randaugment: {ops: 2, magnitude: 10}, mixup: 0.2}
    # big_vision's weight decay is not scaled by the learning rate: its 1e-4 is this 0.1.
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.1, schedule: cosine, warmup_steps: 10000, clip: 1}
