# DINOv2's short recipe: pretrain ViT-L/16 on ImageNet's images for 125,000 steps, with no labels.
#
# Run:        vitrail run pretrain-dino.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  81.6% top-1 by kNN, and 82.9% with a linear head. Not reproduced here. That run centred its targets and
#             shared one head. With Sinkhorn-Knopp and two heads, as here, DINOv3's code reports 82.0% and 83.5%.
name: pretrain-dino

datasets:   # `keep_seen` scores every image, as the published figures do
  images: {shards: data/imagenet-1k, split: train, label: none}
  bank: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-L/16, layer_scale: 1e-5, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    objective:
      name: dino
      local_crops: 8
      local_resolution: 96
      prototypes: 65536
      head: {width: 2048, bottleneck: 256}
      momentum: 0.992
      teacher_temperature: [0.04, 0.07]
      temperature_warmup_steps: 37500
      last_layer_frozen_steps: 1250
      ibot: 1
      koleo: 0.1
    train: images
    resolution: 224
    steps: 125000
    batch_size: 2048
    parallel: fsdp
    stochastic_depth: 0.3
    uniform_stochastic_depth: true
    augment: {crop_area: [0.32, 1], interpolation: bicubic}
    optimizer:
      name: adamw
      lr: 5.66e-3   # 0.004 x the square root of batch_size / 1024
      end_lr: 1e-6
      schedule: cosine
      warmup_steps: 12500
      weight_decay: 0.04
      end_weight_decay: 0.4
      layer_decay: 0.9
      clip: 3
    eval_resize: center
    probes:
      neighbours: {kind: knn, train: bank, eval: [i1k-val], every: 12500}
