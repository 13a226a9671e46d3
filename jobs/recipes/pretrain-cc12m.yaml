# Pretrain a CLIP ViT-B/16 from new weights on CC12M.
#
# Run:        vitrail run pretrain-cc12m.yaml
# Data:       hf download pixparse/cc12m-wds --repo-type dataset --local-dir data/cc12m
#             hf download clip-benchmark/wds_imagenet1k --repo-type dataset --include 'test/*' --include '*.txt' --local-dir data/wds-imagenet
# Published:  36.5% zero-shot top-1 on ImageNet, by the authors of SLIP, after 35 epochs. Not reproduced here. Their text
#             tower is CLIP's, and this one has the shape and the tokenizer of SigLIP's. The optimiser is open_clip's default.
name: pretrain-cc12m

datasets:   # `keep_seen` scores every image, as the published figures do
  cc12m: data/cc12m
  i1k-val: {shards: data/wds-imagenet, split: test, keep_seen: true}   # with its own names and 80 templates

stages:
  pretrain:
    kind: pretrain
    model: ViT-B/16
    objective: {name: clip, text: "hf://google/siglip-base-patch16-224", new_text: true}
    train: cc12m
    eval: [i1k-val]
    eval_every: 5000
    eval_resize: center
    eval_crop: 1
    epochs: 35
    batch_size: 4096
    augment: {crop_area: [0.9, 1], flip: false, interpolation: bicubic}
    optimizer: {name: adamw, lr: 5e-4, weight_decay: 0.2, betas: [0.9, 0.98], schedule: cosine, warmup_steps: 10000}
