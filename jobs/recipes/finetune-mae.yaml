# MAE: fine-tune the authors' ViT-B/16, or the result of pretrain-mae, on ImageNet.
#
# Run:        vitrail run finetune-mae.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  83.7% top-1. Not reproduced here.
#
# Size  lr    layer_decay  stochastic_depth  epochs  Published
# L/16  4e-3  0.75         0.2               50      86.0%
# H/14  4e-3  0.75         0.3               50      86.9%
name: finetune-mae

datasets:   # `keep_seen` scores every image, as the published figures do
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  finetune:
    kind: finetune
    from: hf://facebook/vit-mae-base
    pool: mean
    train: i1k-train
    eval: [i1k-val]
    eval_resize: center
    eval_every: 2500
    resolution: 224
    epochs: 100
    batch_size: 1024
    micro_batch_size: 128
    label_smoothing: 0.1
    stochastic_depth: 0.1
    augment: {crop_area: [0.05, 1], randaugment: {ops: 2, magnitude: 9}, mixup: 0.8, cutmix: 1, erasing: 0.25}
    # The rate is 5e-4 x batch_size / 256, and 6,256 steps are 5 epochs.
    optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05, layer_decay: 0.65, warmup_steps: 6256, clip: off}
