"""Learning from captions, by SigLIP's loss or CLIP's."""
