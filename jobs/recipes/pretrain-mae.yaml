# MAE: pretrain ViT-B/16 on ImageNet's images for 1,600 epochs, with no labels.
#
# Run:        vitrail run pretrain-mae.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  83.7% top-1 after finetune-mae, and 67.8% with a linear head. Not reproduced here.
name: pretrain-mae

datasets:   # `keep_seen` scores every image, as the published figures do
  images: {shards: data/imagenet-1k, split: train, label: none}
  bank: {shards: data/imagenet-1k, split: train, slice: [0, 0.1]}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-B/16, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    objective: {name: mae, mask: 0.75, normalise_targets: true, decoder: {width: 512, depth: 8, heads: 16}}
    train: images
    epochs: 1600
    batch_size: 4096
    micro_batch_size: 256
    augment: {crop_area: [0.2, 1]}
    # The rate is 1.5e-4 x batch_size / 256, and 12,512 steps are 40 epochs.
    optimizer: {name: adamw, lr: 2.4e-3, betas: [0.9, 0.95], weight_decay: 0.05, schedule: cosine, warmup_steps: 12512, clip: off}
    eval_resize: center
    probes:   # not the authors': a score to watch. It stays far below what fine-tuning reaches
      neighbours: {kind: knn, train: bank, eval: [i1k-val], every: 25000}
