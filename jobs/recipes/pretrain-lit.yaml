# LiT: teach BERT to read out a frozen ViT-B/16, on CC12M.
#
# Run:        vitrail run pretrain-lit.yaml
# Data:       hf download pixparse/cc12m-wds --repo-type dataset --local-dir data/cc12m
#             hf download clip-benchmark/wds_imagenet1k --repo-type dataset --include 'test/*' --include '*.txt' --local-dir data/wds-imagenet
# Published:  73.9% zero-shot top-1 on ImageNet for the authors' B/16, from their own weights and far more pairs, so expect
#             less. Not reproduced here. The rate, the decay and the 16 tokens are those of their example for COCO.
name: pretrain-lit

datasets:   # `keep_seen` scores every image, as the published figures do
  cc12m: data/cc12m
  i1k-val: {shards: data/wds-imagenet, split: test, keep_seen: true}   # with its own names and 80 templates

stages:
  pretrain:
    kind: pretrain
    from: hf://timm/vit_base_patch16_224.augreg_in21k
    objective: {name: siglip, text: "hf://google-bert/bert-base-uncased", tokens: 16, freeze: image}
    train: cc12m
    eval: [i1k-val]
    eval_every: 5000
    steps: 55000
    batch_size: 16384
    augment: {crop: none}
    optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.01, schedule: cosine, warmup_steps: 10000, clip: 1}
