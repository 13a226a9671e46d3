# Fine-tune the authors' ImageNet-21k ViT-B/16 on Oxford Flowers-102 at 384 px.
#
# Run:        vitrail run transfer-flowers.yaml
# Data:       hf download clip-benchmark/wds_vtab-flowers --repo-type dataset --local-dir data/flowers
# Published:  99.61% top-1, with the larger ViT-L/16. Not reproduced here.
name: transfer-flowers

datasets:   # `keep_seen` scores every image, as the published figures do
  train: {shards: data/flowers/train, slice: [0, 0.9]}
  holdout: {shards: data/flowers/train, slice: [0.9, 1], keep_seen: true}
  test: {shards: data/flowers/test, keep_seen: true}

stages:
  finetune:
    kind: finetune
    from: hf://google/vit-base-patch16-224-in21k
    train: train
    eval: [holdout, test]
    resolution: 384
    steps: 500
    batch_size: 512
    micro_batch_size: 64
    augment: {crop_area: [0.05, 1]}
    optimizer: {name: sgd, weight_decay: 0, schedule: cosine, warmup_steps: 100, clip: 1}
    sweep: {optimizer.lr: [0.001, 0.003, 0.01, 0.03]}
    select: holdout/top1
