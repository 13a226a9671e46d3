# Pretrain, fine-tune at a higher resolution and score few-shot, on two workers.
name: fashion
workers: 2

datasets:
  train: data/fashion/train
  test: {shards: data/fashion/test, keep_seen: true}

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/7, width: 64, depth: 4, heads: 4, mlp: 256}
    train: train
    eval: [test]
    resolution: 28
    epochs: 3
    batch_size: 128
    optimizer: {lr: 2e-3, warmup_steps: 100}
    augment: {crop: none}
  finetune:
    kind: finetune
    from: pretrain
    train: train
    eval: [test]
    resolution: 35
    epochs: 3
    batch_size: 128
    # A network this small has much to learn again when its patches move.
    optimizer: {name: adamw, lr: 2e-3, weight_decay: 0, layer_decay: 1}
    augment: {crop: none}
  fewshot:
    kind: fewshot
    from: pretrain
    train: train
    eval: [test]
