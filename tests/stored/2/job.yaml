name: sample
output: run
datasets:
  noise: shards
  fit: {images: photos, labels: tags.csv, label_separator: "|", slice: [0, 0.75]}
  held: {images: photos, labels: tags.csv, label_separator: "|", slice: [0.75, 1]}
stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/8, width: 8, depth: 2, heads: 2, mlp: 8}
    train: noise
    eval: [noise]
    eval_resize: center
    resolution: 8
    batch_size: 4
    steps: 4
    log_every: 1
    predictions: true

  # These three lean on the release's defaults.
  bare: {kind: finetune, from: ./bicubic, train: noise, epochs: 1}
  onward: {kind: pretrain, from: pretrain, train: noise, steps: 2, batch_size: 4, loss: sigmoid}
  tags:
    kind: finetune
    from: onward
    train: fit
    eval: [held]
    resolution: 8
    batch_size: 4
    steps: 2
    augment: {crop: none}

  finetune:
    kind: finetune
    from: pretrain
    train: noise
    eval: [noise]
    resolution: 16
    batch_size: 4
    steps: 8
    log_every: 1
    ema: 0.5
    dropout: 0.1
    stochastic_depth: 0.2
    optimizer: {name: muon, lr: 0.05, weight_decay: 0.01, layer_decay: 0.9}
    augment: {crop_area: [0.3, 1], randaugment: true, cutmix: 1}
