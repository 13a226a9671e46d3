# Fine-tune the authors' ImageNet-21k ViT-B/16 on ImageNet at 384 px, and score it on the ReaL labels too.
#
# Run:        vitrail run transfer-imagenet.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
#             data/real.json is in github.com/google-research/reassessed-imagenet
# Published:  84.53% top-1. ViT-L/16 has 85.30%, and 88.62% on ReaL. Not reproduced here.
#
# For the paper's headline runs, add `ema: 0.9999` and use resolution 512 (ViT-L/16) or 518 (ViT-H/14).
name: transfer-imagenet

datasets:   # `keep_seen` scores every image, as the published figures do
  i1k-train: {shards: data/imagenet-1k, split: train, slice: [0, 0.99]}
  holdout: {shards: data/imagenet-1k, split: train, slice: [0.99, 1], keep_seen: true}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}
  real: {shards: data/imagenet-1k, split: validation, labels: data/real.json, keep_seen: true}

stages:
  finetune:
    kind: finetune
    from: hf://google/vit-base-patch16-224-in21k
    train: i1k-train
    eval: [holdout, i1k-val, real]
    resolution: 384
    steps: 20000
    batch_size: 512
    micro_batch_size: 64
    augment: {crop_area: [0.05, 1]}
    optimizer: {name: sgd, weight_decay: 0, schedule: cosine, warmup_steps: 500, clip: 1}
    sweep: {optimizer.lr: [0.003, 0.01, 0.03, 0.06]}
    select: holdout/top1
