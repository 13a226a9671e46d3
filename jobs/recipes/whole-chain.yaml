# The paper in one job: pretrain ViT-B/16 on ImageNet-21k, score it few-shot, and fine-tune it on five datasets.
#
# Run:        vitrail run whole-chain.yaml
# Data:       hf download timm/imagenet-22k-wds --repo-type dataset --local-dir data/imagenet-21k
#             hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
#             hf download clip-benchmark/wds_vtab-NAME --repo-type dataset --local-dir data/NAME
#               for each NAME of cifar10, cifar100, pets and flowers
#             data/real.json is in github.com/google-research/reassessed-imagenet
# Published:  top-1 of 84.53% on ImageNet, 99.02% on CIFAR-10 and 92.06% on CIFAR-100. Not reproduced here.
name: whole-chain

datasets:   # `keep_seen` scores every image, as the published figures do
  i21k-train: {shards: data/imagenet-21k, split: train}
  i1k-train: {shards: data/imagenet-1k, split: train, slice: [0, 0.99]}
  i1k-holdout: {shards: data/imagenet-1k, split: train, slice: [0.99, 1], keep_seen: true}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}
  real: {shards: data/imagenet-1k, split: validation, labels: data/real.json, keep_seen: true}
  cifar10-train: {shards: data/cifar10/train, slice: [0, 0.98]}
  cifar10-holdout: {shards: data/cifar10/train, slice: [0.98, 1], keep_seen: true}
  cifar10-test: {shards: data/cifar10/test, keep_seen: true}
  cifar100-train: {shards: data/cifar100/train, slice: [0, 0.98]}
  cifar100-holdout: {shards: data/cifar100/train, slice: [0.98, 1], keep_seen: true}
  cifar100-test: {shards: data/cifar100/test, keep_seen: true}
  pets-train: {shards: data/pets/train, slice: [0, 0.9]}
  pets-holdout: {shards: data/pets/train, slice: [0.9, 1], keep_seen: true}
  pets-test: {shards: data/pets/test, keep_seen: true}
  flowers-train: {shards: data/flowers/train, slice: [0, 0.9]}
  flowers-holdout: {shards: data/flowers/train, slice: [0.9, 1], keep_seen: true}
  flowers-test: {shards: data/flowers/test, keep_seen: true}

x-transfer: &transfer
  kind: finetune
  from: pretrain
  resolution: 384
  batch_size: 512
  micro_batch_size: 64
  augment: {crop_area: [0.05, 1]}
  optimizer: {name: sgd, weight_decay: 0, schedule: cosine, clip: 1}   # warm-up is a fifth of the steps, and at most 500
  sweep: {optimizer.lr: [0.001, 0.003, 0.01, 0.03]}

stages:
  pretrain:
    kind: pretrain
    model: ViT-B/16
    train: i21k-train
    epochs: 90
    batch_size: 4096
    micro_batch_size: 128
    loss: sigmoid
    head_bias: -10
    dropout: 0.1
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.03, schedule: linear, end_lr: 1e-5, warmup_steps: 10000}
  fewshot:
    kind: fewshot
    from: pretrain
    train: i1k-train
    eval: [i1k-val]
    eval_resize: center
    micro_batch_size: 128
  imagenet:
    <<: *transfer
    train: i1k-train
    eval: [i1k-holdout, i1k-val, real]
    steps: 20000
    sweep: {optimizer.lr: [0.003, 0.01, 0.03, 0.06]}
    select: i1k-holdout/top1
  cifar10:
    <<: *transfer
    train: cifar10-train
    eval: [cifar10-holdout, cifar10-test]
    steps: 10000
    select: cifar10-holdout/top1
  cifar100:
    <<: *transfer
    train: cifar100-train
    eval: [cifar100-holdout, cifar100-test]
    steps: 10000
    select: cifar100-holdout/top1
  pets:
    <<: *transfer
    train: pets-train
    eval: [pets-holdout, pets-test]
    steps: 500
    select: pets-holdout/top1
  flowers:
    <<: *transfer
    train: flowers-train
    eval: [flowers-holdout, flowers-test]
    steps: 500
    select: flowers-holdout/top1
