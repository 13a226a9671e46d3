# Pretrain ViT-B/16 on ImageNet for 300 epochs, as in the paper.
#
# Run:        vitrail run pretrain-imagenet.yaml
# Data:       hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  74.79% top-1, reported by the authors before any fine-tuning. Not reproduced here.
name: pretrain-imagenet

datasets:   # `keep_seen` scores every image, as the published figures do
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: ViT-B/16
    train: i1k-train
    eval: [i1k-val]
    eval_resize: center
    eval_every: 2500
    epochs: 300
    batch_size: 4096
    micro_batch_size: 128
    dropout: 0.1
    optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.3, schedule: cosine, warmup_steps: 10000, clip: 1}
