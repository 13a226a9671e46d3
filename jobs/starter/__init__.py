"""The job that `vitrail init` writes: fine-tuning that suits a source of images and this machine."""
