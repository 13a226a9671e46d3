# Pretrain ViT-L/16 for 7 epochs on a set the size of JFT-300M, as in the paper.
#
# Run:        vitrail run pretrain-jft.yaml datasets.large=s3://your-bucket/shards
# Data:       JFT is not public. Bring about 303M labelled images as WebDataset shards; an image may have many labels.
#             hf download timm/imagenet-1k-wds --repo-type dataset --local-dir data/imagenet-1k
# Published:  783 exaFLOPs. The paper's best L/16 from JFT has 87.76% top-1 on ImageNet, fine-tuned at 512 px with
#             Polyak averaging. Not reproduced here.
#
# The paper's other learning rates:  ViT-B 8e-4, ViT-L/32 6e-4, ViT-H/14 3e-4 (14 epochs), R50 1e-3, R101 8e-4,
# R152 6e-4, R50+ViT-B 8e-4, R50+ViT-L/32 2e-4.
name: pretrain-jft

datasets:   # `keep_seen` scores every image, as the published figures do
  large: data/large
  i1k-train: {shards: data/imagenet-1k, split: train}
  i1k-val: {shards: data/imagenet-1k, split: validation, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: ViT-L/16
    train: large
    eval_resize: center
    epochs: 7
    batch_size: 4096
    micro_batch_size: 64
    loss: sigmoid
    head_bias: -10
    optimizer: {name: adamw, lr: 4e-4, weight_decay: 0.1, schedule: linear, end_lr: 1e-5, warmup_steps: 10000}
    probes:
      imagenet: {train: i1k-train, eval: [i1k-val], shots: [5, 10], every: 25000}
