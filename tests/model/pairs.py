"""Tiny image-text models and text models of transformers, with real tokenizers, and captioned shards for them."""

import io
import json
import re

import numpy as np
import sentencepiece
import torch
import transformers

from tests import drawings
from tests.model.libraries import TOWER
from tests.pipeline.archives import put, write_tar

FORMS = ("a photo of a {}.", "A {}!", "this is one {} on the ground", "{}")
TEXTS = [form.format(name.replace("-", " ")) for form in FORMS for name in drawings.CLASSES]
LENGTH = 12
TEXT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT |= {"vocab_size": 128, "max_position_embeddings": LENGTH}


def save_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([re.sub(r"\W", " ", text.lower()) for text in TEXTS]),
        model_writer=model,
        vocab_size=120,
        model_type="bpe",
        hard_vocab_limit=False,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    file = str(put(folder / "spiece.model", model.getvalue()))
    transformers.SiglipTokenizer(file, model_max_length=LENGTH, model_input_names=["input_ids"]).save_pretrained(folder)


def save_wordpiece(folder):
    words = sorted({word for text in TEXTS for word in re.findall(r"\w+|\S", text.lower())})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({word: number for number, word in enumerate(vocabulary)}).save_pretrained(folder)


def siglip(**text):
    text = TEXT | {"bos_token_id": None, "eos_token_id": 1} | text
    return transformers.SiglipModel(transformers.SiglipConfig(vision_config=TOWER, text_config=text))


def clip():
    text = TEXT | {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    return transformers.CLIPModel(transformers.CLIPConfig(vision_config=TOWER, text_config=text, projection_dim=8))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, initializer_range=0.3))  # with no pooler


def distilbert():
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "vocab_size": 128}
    return transformers.DistilBertModel(transformers.DistilBertConfig(**sizes, max_position_embeddings=LENGTH))


def save(make, folder):
    """Save a model with every tensor moved off its initial value, as training would, with its tokenizer."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = make().eval()
        for name, tensor in model.state_dict().items():
            tensor += 0.2 * torch.rand(tensor.shape) - 0.1 + (2 if name == "logit_scale" else 0)
    model.save_pretrained(folder)
    (save_sentencepiece if isinstance(model, transformers.SiglipModel) else save_wordpiece)(folder)
    if hasattr(model, "vision_model"):
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model


def write_captioned(folder, count, lines=1, seed=1, empty=()):
    """Write drawings as img2dataset would, and return each one's JPEG and captions."""
    random, samples, members = np.random.default_rng(seed), [], []
    for number in range(count):
        label = int(random.integers(len(drawings.CLASSES)))
        forms = [] if number in empty else random.permutation(FORMS)[: 1 + number % lines]
        captions = [form.format(drawings.CLASSES[label].replace("-", " ")) for form in forms]
        samples.append((jpeg := drawings.jpeg(label, random), captions))
        fields = json.dumps({"caption": "\n".join(captions), "key": f"{number:09d}", "width": 32})
        members += [(f"{number:09d}.{end}", data) for end, data in (("jpg", jpeg), ("json", fields))]
        members.append((f"{number:09d}.txt", "\n".join(captions)))
    for shard, start in enumerate(range(0, len(members), 300)):
        write_tar(folder / f"{shard:05d}.tar", members[start : start + 300])
    return samples
