"""Tiny random models of the classes that public weights have, saved as their libraries save them."""

import timm
import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
TOWER = SIZES | {"intermediate_size": 24}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
NAMES = ("a", "b", "c")
RESNET = {"channels": [8, 8, 16, 16], "stem_width": 4, "stem_type": "deep"}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "img_size": 32}


def dinov2():
    return transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, hidden_dropout_prob=0.3, drop_path_rate=0.3))


def mae():
    decoder = {"decoder_hidden_size": 8, "decoder_num_attention_heads": 2, "decoder_num_hidden_layers": 1}
    return transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**TOWER, **decoder, mask_ratio=0.0))


def siglip():
    return transformers.SiglipModel(transformers.SiglipConfig(vision_config=TOWER, text_config=TEXT))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "id2label": dict(enumerate(NAMES))}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def timm_resnet():
    return timm.create_model("resnet10t", num_classes=3, **RESNET)


def timm_swin():
    return timm.create_model("swin_tiny_patch4_window7_224", num_classes=3, **SWIN)


def timm_distilled():
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32}
    return timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, **sizes)


def save(make, folder, **options):
    """With every tensor moved off its initial value, as training would."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = make().eval()
        for tensor in model.state_dict().values():
            tensor += 0.2 * torch.rand(tensor.shape) - 0.1 if tensor.is_floating_point() else 0
    if isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(folder, **options)
        crop = {"size": {"shortest_edge": 40}, "crop_size": 32, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.25}
        transformers.BitImageProcessor(**crop).save_pretrained(folder)
    else:
        stated = {"input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.1, 0.2, 0.3), "std": (0.25,) * 3}
        timm.models.save_for_hf(model, str(folder), {"label_names": NAMES}, safe_serialization=True, data_config=stated)
    return model
