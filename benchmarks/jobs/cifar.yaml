# The same chain on 5,000 CIFAR-10 images packed from class folders, then ViT-Ti/16 on full-size photographs.
name: cifar
workers: 2

datasets:
  train: data/cifar/train
  test: {shards: data/cifar/test, keep_seen: true}
  photos: data/photos

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/8, width: 64, depth: 4, heads: 4, mlp: 256}
    train: train
    eval: [test]
    resolution: 32
    epochs: 8
    batch_size: 128
    optimizer: {lr: 2e-3}
    augment: {crop: none}
  finetune:
    kind: finetune
    from: pretrain
    train: train
    eval: [test]
    resolution: 40
    epochs: 3
    batch_size: 128
    optimizer: {name: sgd, lr: 0.03}
    augment: {crop: none}
  fewshot:
    kind: fewshot
    from: pretrain
    train: train
    eval: [test]
  photos:
    kind: pretrain
    model: ViT-Ti/16
    train: photos
    steps: 20
    batch_size: 16
    log_every: 1
    augment: {randaugment: {ops: 2, magnitude: 10}, mixup: 0.2}
