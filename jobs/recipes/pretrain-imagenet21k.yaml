# Pretrain ViT-B/16 on ImageNet-21k for 90 epochs, as in the paper.
#
# Run:        vitrail run pretrain-imagenet21k.yaml
# Data:       hf download timm/imagenet-22k-wds --repo-type dataset --local-dir data/imagenet-21k
#             hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  84.53% top-1 on ImageNet after fine-tuning (see transfer-imagenet). Not reproduced here.
name: pretrain-imagenet21k

datasets:   # `keep_seen` scores every image, as the published figures do
  i21k-train: {shards: data/imagenet-21k, split: train}
  i21k-val: {shards: data/imagenet-21k, split: validation, keep_seen: true}
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: ViT-B/16
    train: i21k-train
    eval: [i21k-val]
    eval_resize: center
    eval_every: 25000
    epochs: 90
    batch_size: 4096
    micro_batch_size: 128
    loss: sigmoid
    head_bias: -10
    dropout: 0.1
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.03, schedule: linear, end_lr: 1e-5, warmup_steps: 10000}
    probes:
      imagenet: {train: i1k-train, eval: [i1k-val], shots: [5, 10], every: 25000}
