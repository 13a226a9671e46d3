# Fine-tune both towers of SigLIP B/16 on your own captions, and keep the weights that retrieve best.
#
# Run:        vitrail run finetune-siglip.yaml
# Data:       your own, as img2dataset writes it, in data/web
#             hf download clip-benchmark/wds_imagenet1k --repo-type dataset --include 'test/*' --include '*.txt' --local-dir data/wds-imagenet
# Published:  76.0% zero-shot top-1 on ImageNet for the weights that this starts from, by open_clip. Not reproduced here.
#             Nothing is published for the fine-tuning, whose length is a starting point.
name: finetune-siglip

datasets:   # `keep_seen` scores every image, as the published figures do
  web: {shards: data/web, slice: [0, 0.99]}
  held-out: {shards: data/web, slice: [0.99, 1], limit: 5000}
  i1k-val: {shards: data/wds-imagenet, split: test, keep_seen: true}   # with its own names and 80 templates

stages:
  before: {kind: zeroshot, from: "hf://google/siglip-base-patch16-224", eval: [i1k-val]}
  align:
    kind: finetune
    from: hf://google/siglip-base-patch16-224
    objective: siglip
    train: web
    eval: [held-out]
    keep_best: held-out/text_to_image_r1   # step 0 counts
    epochs: 1
    batch_size: 4096
  after: {kind: zeroshot, from: align, eval: [i1k-val]}   # shows how much general knowledge it has kept
