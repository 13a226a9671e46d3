# DeiT III: train ViT-B/16 on ImageNet alone, for 800 epochs at 192 px and then 20 at 224.
#
# Run:        vitrail run pretrain-deit3.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  83.8% top-1. Not reproduced here.
#
# Size  resolution  lr    stochastic_depth  Published
# S/16  224         4e-3  0.05              81.4%, with no second stage
# L/16  192         3e-3  0.45              84.9%
# H/14  160         3e-3  0.6               85.2%. Give 154, which its patches divide
name: pretrain-deit3

datasets:   # `keep_seen` scores every image, as the published figures do
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

x-both: &both
  train: i1k-train
  eval: [i1k-val]
  eval_resize: center
  eval_crop: 1
  batch_size: 2048
  micro_batch_size: 128
  loss: sigmoid
  mean_over_classes: true
  whole_mixed_labels: true
  stochastic_depth: 0.2
  uniform_stochastic_depth: true
  augment: {crop_area: [0.05, 1], repeats: 3, three_augment: true, color_jitter: 0.3, mixup: 0.8, cutmix: 1}

stages:
  pretrain:
    <<: *both
    kind: pretrain
    model: {name: ViT-B/16, layer_scale: 1e-4, class_position: false, pre_logits: false}
    head_bias: 0
    resolution: 192
    epochs: 800
    eval_every: 6250
    # 3,128 steps are 5 epochs.
    optimizer: {name: lamb, lr: 3e-3, weight_decay: 0.05, schedule: cosine, warmup_steps: 3128}
  finetune:
    # The size, length, optimiser, rate and weight decay are the authors'. The rest is carried over from above.
    <<: *both
    kind: finetune
    from: pretrain
    head: keep
    resolution: 224
    epochs: 20
    optimizer: {name: adamw, lr: 1e-5, weight_decay: 0.1, layer_decay: 1, schedule: cosine}
