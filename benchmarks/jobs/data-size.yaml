# The dataset-size study in miniature: three families of about one cost, on nested subsets, for the same steps.
name: data-size
workers: 2

datasets:
  600: {shards: data/fashion/train, limit: 600}
  6000: {shards: data/fashion/train, limit: 6000}
  60000: data/fashion/train
  test: {shards: data/fashion/test, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    eval: [test]
    resolution: 28
    steps: 450
    batch_size: 128
    optimizer: {lr: 2e-3}
    augment: {crop: none}
    sweep:
      model:
        - {name: ViT-Ti/7, width: 64, depth: 4, heads: 4, mlp: 256}
        - {name: R26x1, stages: [1, 1], stem_width: 32}
        - {name: R26+ViT-Ti/4, stages: [1], stem_width: 16, width: 48, depth: 2, heads: 4, mlp: 192}
      train: [600, 6000, 60000]
