# Adapt public MAE weights to your unlabelled images, fine-tune on a few labels, and distil into a MobileNet.
#
# Run:        vitrail run adapt-and-distill.yaml
# Data:       your own. `unlabelled` is any folder of images, and `labelled` has a folder for each class
# Published:  nothing for this chain. Distillation like the last stage's, on long schedules, takes a ResNet-50 to 82.8%
#             top-1 on ImageNet. Not reproduced here. The lengths and rates are starting points.
name: adapt-and-distill

datasets:
  web: {images: data/unlabelled, label: none}
  train: {images: data/labelled, slice: [0, 0.8], slice_by: key}
  val: {images: data/labelled, slice: [0.8, 1], slice_by: key}

stages:
  adapt:
    kind: pretrain
    from: hf://facebook/vit-mae-base   # with its own decoder, mask and targets
    objective: mae
    train: web
    epochs: 50
    batch_size: 1024
    micro_batch_size: 128
    augment: {crop_area: [0.2, 1]}
    optimizer: {name: adamw, lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.05, schedule: cosine}
  big:
    kind: finetune
    from: adapt
    pool: mean
    train: train
    eval: [val]
    resolution: 224
    epochs: 50
    batch_size: 128
    micro_batch_size: 64
    label_smoothing: 0.1
    stochastic_depth: 0.1
    augment: {crop_area: [0.05, 1], randaugment: {ops: 2, magnitude: 9}, mixup: 0.8, cutmix: 1}
    optimizer: {name: adamw, lr: 5e-4, weight_decay: 0.05, layer_decay: 0.65}
    keep_best: val/balanced_top1
  small:
    kind: finetune
    from: hf://timm/mobilenetv3_large_100.ra_in1k
    objective: {name: distill, teacher: big}   # it takes the teacher's classes, and needs no labels
    train: web
    eval: [val]
    epochs: 100
    batch_size: 512
    micro_batch_size: 128
    augment: {crop_area: [0.05, 1], mixup: 1}
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05, layer_decay: 1}
