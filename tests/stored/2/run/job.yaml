format: 1
name: sample
output: /tmp/vitrail-sample/run
seed: 0
max_restarts: 3
stall_seconds: 300.0
resources:
  device: auto
  cpus_per_worker: 1
  buffer_mb: 512
  wait_minutes: 10
tracking:
  experiment: vitrail
datasets:
  noise:
    shards:
    - /tmp/vitrail-sample/shards
    skip_bad_shards: false
    slice:
    - 0
    - 1
    slice_by: position
  fit:
    shards: []
    images: /tmp/vitrail-sample/photos
    labels: /tmp/vitrail-sample/tags.csv
    label_separator: '|'
    skip_bad_shards: false
    slice:
    - 0.0
    - 0.75
    slice_by: position
  held:
    shards: []
    images: /tmp/vitrail-sample/photos
    labels: /tmp/vitrail-sample/tags.csv
    label_separator: '|'
    skip_bad_shards: false
    slice:
    - 0.75
    - 1.0
    slice_by: position
stages:
  pretrain:
    kind: pretrain
    model:
      name: ViT-Ti/8
      width: 8
      depth: 2
      heads: 2
      mlp: 8
    train: noise
    eval:
    - noise
    eval_resize: center
    resolution: 8
    batch_size: 4
    steps: 4
    log_every: 1
    predictions: true
  bare:
    kind: finetune
    from: /tmp/vitrail-sample/bicubic
    train: noise
    epochs: 1
  onward:
    kind: pretrain
    from: pretrain
    train: noise
    steps: 2
    batch_size: 4
    loss: sigmoid
  tags:
    kind: finetune
    from: onward
    train: fit
    eval:
    - held
    resolution: 8
    batch_size: 4
    steps: 2
    augment:
      crop: none
  finetune:
    kind: finetune
    from: pretrain
    train: noise
    eval:
    - noise
    resolution: 16
    batch_size: 4
    steps: 8
    log_every: 1
    ema: 0.5
    dropout: 0.1
    stochastic_depth: 0.2
    optimizer:
      name: muon
      lr: 0.05
      weight_decay: 0.01
      layer_decay: 0.9
    augment:
      crop_area:
      - 0.3
      - 1
      randaugment: true
      cutmix: 1
