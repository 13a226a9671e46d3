# Learning with no labels: MAE against new weights, and a student against its teacher.
name: objectives
workers: 1

datasets:
  train: data/small-fashion/train
  images: {shards: data/small-fashion/train, label: none}
  test: {shards: data/small-fashion/test, keep_seen: true}

x-vit: &vit {name: ViT-Ti/7, width: 64, depth: 4, heads: 4, mlp: 256}
x-small: &small {kind: pretrain, resolution: 28, batch_size: 64, augment: {crop: none, flip: false}, log_every: 50}
x-adamw: &adamw {name: adamw, lr: 3e-3, weight_decay: 0.01, schedule: cosine}
x-mae: &mae
  <<: *small
  model: {<<: *vit, pool: mean}
  objective: {name: mae, decoder: {width: 64, depth: 2, heads: 4}}
  train: images
  probes: {neighbours: {kind: knn, train: train, eval: [test]}}

stages:
  new:
    <<: *mae
    steps: 1
    optimizer: {lr: 0}
  mae:
    <<: *mae
    steps: 2000
    optimizer: {<<: *adamw, warmup_steps: 200}
  teacher:
    <<: *small
    model: {<<: *vit, pre_logits: false}
    train: train
    eval: [test]
    steps: 400
    optimizer: {<<: *adamw, name: muon, warmup_steps: 40}
  student:
    <<: *small
    model: {<<: *vit, depth: 2}
    objective: {name: distill, teacher: teacher}
    train: images
    eval: [test]
    steps: 800
    optimizer: {<<: *adamw, warmup_steps: 80}
