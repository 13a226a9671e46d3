# Noisy Student: a teacher labels unlabelled images, and a noised student learns from those and from the true labels.
#
# Run:        vitrail run noisy-student.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
#             and any unlabelled shards under data/unlabelled
# Published:  88.4% top-1 on ImageNet (Xie et al., 2020), for EfficientNet-L2 after three rounds on 300M images. Not
#             reproduced here. This is one round with EfficientNet-B4. For another, add a `predict` stage from `student`.
name: noisy-student

datasets:
  train: {shards: data/imagenet-1k, split: train}
  val: {shards: data/imagenet-1k, split: validation, keep_seen: true}
  web: {shards: data/unlabelled, label: none}

stages:
  clean:                               # the authors left out the validation images too
    kind: curate
    from: hf://facebook/dinov2-small
    data: web
    against: [val]
  guessed:
    kind: predict
    from: hf://timm/efficientnet_b4.ra2_in1k
    data: clean
    confidence: 0.3
  student:
    kind: finetune                     # the authors train each student from new weights, for 350 epochs of ImageNet
    from: hf://timm/efficientnet_b4.ra2_in1k
    train: {train: 1, guessed: 3}
    eval: [val]
    steps: 200000
    batch_size: 2048
    class_weights: balanced            # in place of copying the rare classes' images
    dropout: 0.5
    stochastic_depth: 0.2
    augment: {crop_area: [0.08, 1], randaugment: {ops: 2, magnitude: 10}}
