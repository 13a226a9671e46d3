"""What `vitrail init` writes: a fine-tuning job that suits a source of images and this machine."""
