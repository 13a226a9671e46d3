# The paper's compute study: transfer accuracy against pretraining FLOPs for ResNets, ViTs and hybrids.
#
# Run:        vitrail run study-compute.yaml && vitrail report runs/study-compute
# Data:       JFT is not public. Bring about 303M labelled images as WebDataset shards, in data/large.
#             hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  from 50 exaFLOPs (R50x1) to 4,262 (ViT-H/14), ViTs need less compute than ResNets for the same accuracy,
#             and hybrids lead only at small budgets. Not reproduced here.
name: study-compute

datasets:   # `keep_seen` scores every image, as the published figures do
  large: data/large
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    train: large
    batch_size: 4096
    micro_batch_size: 64
    loss: sigmoid
    head_bias: -10
    optimizer: {name: adamw, weight_decay: 0.1, schedule: linear, warmup_steps: 10000}
    sweep:
      model, optimizer.lr, epochs:
        - [ViT-B/32, 8e-4, 7]
        - [ViT-B/16, 8e-4, 7]
        - [ViT-L/32, 6e-4, 7]
        - [ViT-L/16, 4e-4, 7]
        - [ViT-H/14, 3e-4, 14]
        - [R50x1, 1e-3, 7]
        - [R50x2, 1e-3, 7]
        - [R101x1, 8e-4, 7]
        - [R152x2, 6e-4, 7]
        - [R200x3, 6e-4, 14]   # R152's learning rate
        - [R50+ViT-B/32, 8e-4, 7]
        - [R50+ViT-B/16, 8e-4, 7]
        - [R50+ViT-L/32, 2e-4, 7]

  # With no `select` above, these two run once for each of its trials.
  fewshot:
    kind: fewshot
    from: pretrain
    train: i1k-train
    eval: [i1k-val]
    eval_resize: center
    shots: [5, 10]

  imagenet:
    kind: finetune
    from: pretrain
    train: i1k-train
    eval: [i1k-val]
    resolution: 448   # the paper's is 384, which a patch of 14 does not divide; 14, 16 and 32 all divide this
    steps: 20000
    batch_size: 512
    micro_batch_size: 16
    augment: {crop_area: [0.05, 1]}
    optimizer: {name: sgd, lr: 0.01, weight_decay: 0, schedule: cosine, warmup_steps: 500, clip: 1}
