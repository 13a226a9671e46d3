# The paper's dataset-size study: ViTs and ResNets on nested subsets of 9M, 30M, 90M and 303M images.
#
# Run:        vitrail run study-data-size.yaml && vitrail report runs/study-data-size
# Data:       JFT is not public. Bring about 303M labelled images as WebDataset shards, in data/large.
#             hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  by few-shot accuracy, ResNets win on the small subsets and ViTs from about 90M images on.
#             Not reproduced here.
#
# Every trial has the same settings and steps, so the small subsets overfit. The probe shows where that begins.
name: study-data-size

datasets:   # `keep_seen` scores every image, as the published figures do
  9m: {shards: data/large, limit: 9_000_000}
  30m: {shards: data/large, limit: 30_000_000}
  90m: {shards: data/large, limit: 90_000_000}
  all: data/large
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    steps: 517_823   # 7 epochs of 303M images
    batch_size: 4096
    micro_batch_size: 64
    loss: sigmoid
    head_bias: -10
    eval_resize: center
    optimizer: {name: adamw, weight_decay: 0.1, schedule: linear, warmup_steps: 10000}
    probes:
      imagenet: {train: i1k-train, eval: [i1k-val], shots: [5, 10], every: 25000}
    sweep:
      model, optimizer.lr:
        - [ViT-B/32, 8e-4]
        - [ViT-L/32, 6e-4]
        - [ViT-L/16, 4e-4]
        - [R50x1, 1e-3]
        - [R152x2, 6e-4]
      train: [9m, 30m, 90m, all]
