# Fine-tune on the 19 tasks of VTAB-1k, 1,000 images each, with one learning rate as in the paper.
#
# Run:        vitrail run study-vtab.yaml && vitrail report runs/study-vtab
# Data:       for each wds_* folder named below:
#             hf download clip-benchmark/wds_vtab-pets --repo-type dataset --local-dir data/wds_vtab-pets
#             `limit` takes a fixed random 1,000 of each training set. They are not the official 1,000.
# Published:  a mean of 72.72%, with the larger ViT-L/16 from ImageNet-21k. Not reproduced here.
name: study-vtab

datasets:   # `keep_seen` scores every image, as the published figures do
  caltech101-train: {shards: data/wds_vtab-caltech101/train, limit: 1000}
  caltech101-test: {shards: data/wds_vtab-caltech101/test, keep_seen: true}
  cifar100-train: {shards: data/wds_vtab-cifar100/train, limit: 1000}
  cifar100-test: {shards: data/wds_vtab-cifar100/test, keep_seen: true}
  dtd-train: {shards: data/wds_vtab-dtd/train, limit: 1000}
  dtd-test: {shards: data/wds_vtab-dtd/test, keep_seen: true}
  flowers-train: {shards: data/wds_vtab-flowers/train, limit: 1000}
  flowers-test: {shards: data/wds_vtab-flowers/test, keep_seen: true}
  pets-train: {shards: data/wds_vtab-pets/train, limit: 1000}
  pets-test: {shards: data/wds_vtab-pets/test, keep_seen: true}
  sun397-train: {shards: data/wds_sun397/train, limit: 1000}
  sun397-test: {shards: data/wds_sun397/test, keep_seen: true}
  svhn-train: {shards: data/wds_vtab-svhn/train, limit: 1000}
  svhn-test: {shards: data/wds_vtab-svhn/test, keep_seen: true}
  camelyon-train: {shards: data/wds_vtab-pcam/train, limit: 1000}
  camelyon-test: {shards: data/wds_vtab-pcam/test, keep_seen: true}
  eurosat-train: {shards: data/wds_vtab-eurosat/train, limit: 1000}
  eurosat-test: {shards: data/wds_vtab-eurosat/test, keep_seen: true}
  resisc45-train: {shards: data/wds_vtab-resisc45/train, limit: 1000}
  resisc45-test: {shards: data/wds_vtab-resisc45/test, keep_seen: true}
  retinopathy-train: {shards: data/wds_vtab-diabetic_retinopathy/train, limit: 1000}
  retinopathy-test: {shards: data/wds_vtab-diabetic_retinopathy/test, keep_seen: true}
  clevr-count-train: {shards: data/wds_vtab-clevr_count_all/train, limit: 1000}
  clevr-count-test: {shards: data/wds_vtab-clevr_count_all/test, keep_seen: true}
  clevr-distance-train: {shards: data/wds_vtab-clevr_closest_object_distance/train, limit: 1000}
  clevr-distance-test: {shards: data/wds_vtab-clevr_closest_object_distance/test, keep_seen: true}
  dmlab-train: {shards: data/wds_vtab-dmlab/train, limit: 1000}
  dmlab-test: {shards: data/wds_vtab-dmlab/test, keep_seen: true}
  dsprites-location-train: {shards: data/wds_vtab-dsprites_label_x_position/train, limit: 1000}
  dsprites-location-test: {shards: data/wds_vtab-dsprites_label_x_position/test, keep_seen: true}
  dsprites-orientation-train: {shards: data/wds_vtab-dsprites_label_orientation/train, limit: 1000}
  dsprites-orientation-test: {shards: data/wds_vtab-dsprites_label_orientation/test, keep_seen: true}
  kitti-train: {shards: data/wds_vtab-kitti_closest_vehicle_distance/train, limit: 1000}
  kitti-test: {shards: data/wds_vtab-kitti_closest_vehicle_distance/test, keep_seen: true}
  smallnorb-azimuth-train: {shards: data/wds_vtab-smallnorb_label_azimuth/train, limit: 1000}
  smallnorb-azimuth-test: {shards: data/wds_vtab-smallnorb_label_azimuth/test, keep_seen: true}
  smallnorb-elevation-train: {shards: data/wds_vtab-smallnorb_label_elevation/train, limit: 1000}
  smallnorb-elevation-test: {shards: data/wds_vtab-smallnorb_label_elevation/test, keep_seen: true}

stages:
  vtab:
    kind: finetune
    from: hf://google/vit-base-patch16-224-in21k
    resolution: 384
    steps: 2500
    batch_size: 512
    micro_batch_size: 64
    optimizer: {name: sgd, lr: 0.01, weight_decay: 0, schedule: cosine, clip: 1}
    augment: {crop: none, flip: false}   # flips and crops destroy the structured tasks' labels
    sweep:
      train, eval:
        - [caltech101-train, caltech101-test]
        - [cifar100-train, cifar100-test]
        - [dtd-train, dtd-test]
        - [flowers-train, flowers-test]
        - [pets-train, pets-test]
        - [sun397-train, sun397-test]
        - [svhn-train, svhn-test]
        - [camelyon-train, camelyon-test]
        - [eurosat-train, eurosat-test]
        - [resisc45-train, resisc45-test]
        - [retinopathy-train, retinopathy-test]
        - [clevr-count-train, clevr-count-test]
        - [clevr-distance-train, clevr-distance-test]
        - [dmlab-train, dmlab-test]
        - [dsprites-location-train, dsprites-location-test]
        - [dsprites-orientation-train, dsprites-orientation-test]
        - [kitti-train, kitti-test]
        - [smallnorb-azimuth-train, smallnorb-azimuth-test]
        - [smallnorb-elevation-train, smallnorb-elevation-test]
