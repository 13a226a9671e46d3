# Adapt DINOv2 to your unlabelled images, and distil its features into a MobileNet.
#
# Run:        vitrail run adapt-dino.yaml
# Data:       your own. `unlabelled` has WebDataset shards, and `labelled` has a folder for each class
# Published:  nothing for this chain. The lengths are starting points, and the rates are the defaults.
name: adapt-dino

datasets:
  web: {shards: data/unlabelled, label: none}
  train: {images: data/labelled, slice: [0, 0.8]}
  val: {images: data/labelled, slice: [0.8, 1]}

stages:
  adapt:
    kind: pretrain
    from: hf://facebook/dinov2-small
    objective: dino
    train: web
    resolution: 224
    steps: 20000
    batch_size: 384
    probes:
      near: {kind: knn, train: train, eval: [val], every: 1000}
    keep_best: val/knn_top1   # step 0 counts, so the result is never behind DINOv2 itself on `val`
  small:
    kind: finetune
    from: hf://timm/mobilenetv3_large_100.ra_in1k
    objective: {name: distill, teacher: adapt}   # it has no classifier, so its features are matched
    train: web
    steps: 50000
    batch_size: 512
    augment: {crop_area: [0.05, 1], mixup: 1}
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05, layer_decay: 1}
    probes:
      near: {kind: knn, train: train, eval: [val], every: 5000}
  classify:
    kind: finetune
    from: small
    train: train
    eval: [val]
    epochs: 20
