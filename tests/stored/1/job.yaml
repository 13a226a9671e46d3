name: sample
output: run
datasets:
  noise: shards
stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/4, width: 8, depth: 2, heads: 2, mlp: 8}
    train: noise
    eval: [noise]
    resolution: 8
    batch_size: 4
    steps: 4
    log_every: 1
    predictions: true
  finetune:
    kind: finetune
    from: pretrain
    train: noise
    eval: [noise]
    resolution: 12
    batch_size: 4
    steps: 8
    log_every: 1
    ema: 0.5
    stochastic_depth: 0.2
    optimizer: {name: adamw, lr: 0.05}
    augment: {randaugment: {ops: 2, magnitude: 10}, mixup: 0.2}
