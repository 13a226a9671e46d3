# Fine-tune the authors' ImageNet-21k ViT-B/16 on CIFAR-10 at 384 px.
#
# Run:        vitrail run transfer-cifar10.yaml
# Data:       hf download clip-benchmark/wds_vtab-cifar10 --repo-type dataset --local-dir data/cifar10
# Published:  99.02% top-1. ViT-L/16 has 99.15%. Not reproduced here.
name: transfer-cifar10

datasets:   # `keep_seen` scores every image, as the published figures do
  train: {shards: data/cifar10/train, slice: [0, 0.98]}
  holdout: {shards: data/cifar10/train, slice: [0.98, 1], keep_seen: true}
  test: {shards: data/cifar10/test, keep_seen: true}

stages:
  finetune:
    kind: finetune
    from: hf://google/vit-base-patch16-224-in21k
    train: train
    eval: [holdout, test]
    resolution: 384
    steps: 10000
    batch_size: 512
    micro_batch_size: 64
    augment: {crop_area: [0.05, 1]}
    optimizer: {name: sgd, weight_decay: 0, schedule: cosine, warmup_steps: 500, clip: 1}
    sweep: {optimizer.lr: [0.001, 0.003, 0.01, 0.03]}
    select: holdout/top1
