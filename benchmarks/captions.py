"""Learning from captions, beside other libraries: python -m benchmarks.captions {stream,step,public,recall,learn}...

stream: the captioned stream against the labelled one, and against open_clip's loader.
step: SigLIP B/16's first loss and its step, against a plain loop's over transformers' SiglipModel.
public: SigLIP B/16's zero-shot top-1 on the CIFAR subset, against transformers'.
recall: retrieval against clip-benchmark's. That, and the templates of `public`, need `pip install clip-benchmark`.
learn: new towers on Fashion-MNIST, with captions made from its labels.

Each runs in this process on one thread, and speeds are by its CPU time.
"""

import argparse
import functools
import importlib.resources
import io
import itertools
import json
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

from benchmarks import shards
from benchmarks.compare import Row, publish
from benchmarks.objectives import race
from benchmarks.small_jobs import GARMENTS, read_fashion
from tests.jobs.executor import LocalRun
from tests.jobs.local import Reporter, alone
from tests.jobs.samples import first_inputs, task_of
from tests.model import pairs
from tests.pipeline.archives import contents, pack, put, write_tar
from vitrail.jobs.output import journal
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner
from vitrail.pipeline.loading.local import read

SIGLIP = "google/siglip-base-patch16-224"
FORMS = ("a photo of a {}.", "a {}", "a picture of the {}", "this is a {}")
SENTENCE = "a small brown dog runs along the beach at sunset with two children and an old red kite in the sky"


def job_of(folder, datasets, **stage):
    datasets = {name: str(place) for name, place in datasets.items()}
    return {"name": "job", "output": f"{folder}/out", "datasets": datasets, "stages": {"pre": stage}}


def training_task(folder, batch_size, **stage):
    stage = {"kind": "finetune", "from": f"hf://{SIGLIP}", "objective": "siglip", "train": "web"} | stage
    return task_of(job_of(folder, {"web": f"{folder}/web"}, steps=10**6, batch_size=batch_size, **stage), folder)


def write_photographs(folder, count):
    """Write the full-size photographs again and again, each with a label and a caption of twelve words."""
    random, members = np.random.default_rng(0), []
    for number, photo in zip(range(count), itertools.cycle(shards.images_in(shards.PHOTOS))):
        fields = {"cls": str(number % 10), "jpg": photo, "txt": " ".join(random.choice(SENTENCE.split(), 12))}
        members += [(f"{number:06d}.{field}", data) for field, data in fields.items()]
    return write_tar(Path(folder, "web/0.tar"), members)


def stream(folder):
    import open_clip
    from open_clip_train import data as loaders

    # webdataset 1.0 marks the end of each shard with an empty sample, which open_clip does not expect.
    loaders.tar_file_expander = functools.partial(loaders.tar_file_expander, eof_value=None)
    shard, size, steps = write_photographs(folder, 1024), 64, 8
    pairs.save(pairs.bert, Path(folder, "bert"))

    def ours(**stage):
        sampler = training_task(folder, size, augment={"crop_area": [0.9, 1], "flip": False}, **stage).training.sampler
        firsts = itertools.count(1, steps)
        return lambda: list(read(sampler, range(first := next(firsts), first + steps), range(size)))

    def theirs():
        options = SimpleNamespace(train_data=str(shard), train_num_samples=1024, train_data_upsampling_factors=None)
        vars(options).update(dataset_resampled=True, seed=0, batch_size=size, workers=0, world_size=1)
        transform = open_clip.image_transform(224, is_train=True)
        traits = SimpleNamespace(naflex_text_in_token_budget=False, variable_text=False)  # a plain CLIP's
        tokenizer = open_clip.SimpleTokenizer()
        data = loaders.get_wds_dataset(options, transform, True, tokenizer=tokenizer, model_traits=traits)
        batches = itertools.chain.from_iterable(itertools.repeat(data.dataloader))
        return lambda: list(itertools.islice(batches, steps))

    labelled, captioned = ours(objective="classify"), ours()
    fast = ours(objective={"name": "siglip", "text": f"{folder}/bert"})
    contests = {
        ("Captioned photographs, SigLIP's tokenizer", "the same with labels", 0.95): (captioned, labelled),
        ("Captioned photographs, BERT's tokenizer", "the same with labels", 0.95): (fast, labelled),
        ("Captioned photographs, SigLIP's tokenizer", "open_clip's loader", 1.7): (captioned, theirs()),
    }
    rows = [
        Row(work, peer, *race(*pair, size * steps, 7), "images/CPU s", target)
        for (work, peer, target), pair in contests.items()
    ]
    publish("captions_stream", rows)


def both_steps(folder, size):
    """Return our step from SigLIP B/16 and a plain loop's, on one batch. Each gives its loss."""
    write_photographs(folder, size)
    task = training_task(folder, size)
    inputs, numbers = first_inputs(task), itertools.count(1)
    model = transformers.SiglipModel.from_pretrained(SIGLIP).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)

    def theirs():
        loss = model(input_ids=inputs.tensors["tokens"].long(), pixel_values=inputs.images, return_loss=True).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def ours_on(world):
        learner = new_learner(task, task.training, WorkerContext(world, read, Reporter()))
        return lambda: learner.step(next(numbers), inputs.tensors | {"weights": inputs.weights})[0].item() / size

    return ours_on, theirs


def step(folder, size=4):
    ours_on, theirs = both_steps(folder, size)
    with alone() as world:
        ours = ours_on(world)
        print(f"First loss: ours {ours():.6f}, transformers' {theirs():.6f}")
        rates = race(ours, theirs, size, 5)
    publish("captions_step", [Row(f"SigLIP B/16 step of {size} pairs", "a plain loop", *rates, "pairs/CPU s", 1)])


@torch.no_grad()
def library_embeddings(name, files, texts):
    model, processor = transformers.AutoModel.from_pretrained(name), transformers.AutoProcessor.from_pretrained(name)
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    groups = (processor(images=images[at : at + 20], return_tensors="pt") for at in range(0, len(images), 20))
    of_images = torch.cat([model.get_image_features(**pixels).pooler_output for pixels in groups])
    tokens = processor.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
    return map(torch.nn.functional.normalize, (of_images, model.get_text_features(**tokens).pooler_output))


def public(folder):
    index = pack(shards.CIFAR, Path(folder, "cifar"))[f"{folder}/cifar/test"]
    listed = importlib.resources.files("clip_benchmark") / "datasets/en_zeroshot_classification_templates.json"
    templates = json.loads(listed.read_text())["cifar10"]
    job = job_of(folder, {"test": index.home}, kind="zeroshot", eval=["test"], prompts=templates, predictions=True)
    stage = LocalRun()(job, f"stages.pre.from=hf://{SIGLIP}")["stages"]["pre"]
    guesses = torch.tensor(pq.read_table(stage["predictions"]["test"])["prediction"].to_pylist())
    _, files, labels = zip(*contents(index), strict=True)
    prompts = [template.format(c=name) for name in index.class_names for template in templates]
    theirs, classes = [], None
    for start in range(0, len(files), 100):  # it is slow, so each hundred images get a line
        images, texts = library_embeddings(SIGLIP, files[start : start + 100], prompts if classes is None else [""])
        if classes is None:
            classes = torch.nn.functional.normalize(texts.view(index.classes, len(templates), -1).mean(1))
        theirs += (images @ classes.T).argmax(1).tolist()
        both, right = torch.stack([guesses[: len(theirs)], torch.tensor(theirs)]), torch.tensor(labels[: len(theirs)]).T
        differing, (ours_right, theirs_right) = int((both[0] != both[1]).sum()), (both == right).sum(1).tolist()
        print(
            f"Of {len(theirs)}: ours {ours_right} right, transformers' {theirs_right}; {differing} differ", flush=True
        )


def recall(folder):
    from clip_benchmark.metrics.zeroshot_retrieval import recall_at_k

    pairs.save(pairs.siglip, weights := Path(folder, "siglip"))
    random, members, texts, owners = np.random.default_rng(0), [], [], []
    files = [file for file, _ in pairs.write_captioned(Path(folder, "drawn"), 60)]
    words = " ".join(pairs.TEXTS).lower().split()
    for number, file in enumerate(files):
        captions = [" ".join(random.choice(words, 6)) for _ in range(1 + number % 5)]
        members += [(f"{number}.jpg", file), (f"{number}.txt", "\n".join(captions))]
        texts, owners = texts + captions, owners + [number] * len(captions)
    job = job_of(folder, {"pairs": write_tar(Path(folder, "pairs/0.tar"), members)}, kind="zeroshot", eval=["pairs"])
    metrics = LocalRun()(job, f"stages.pre.from={weights}")["stages"]["pre"]["metrics"]
    of_images, of_texts = library_embeddings(weights, files, texts)
    scores, matches = of_texts @ of_images.T, torch.tensor(owners)[:, None] == torch.arange(len(files))
    for direction, pair in {"text_to_image": (scores, matches), "image_to_text": (scores.T, matches.T)}.items():
        for k in (1, 5, 10):
            theirs = (recall_at_k(*pair, k) > 0).double().mean().item()
            print(f"{direction} R@{k}: ours {metrics[f'pairs/{direction}_r{k}']:.4f}, clip-benchmark's {theirs:.4f}")


def learn(folder):
    for split, count in {"train": 20_000, "test": 3000}.items():
        members = []
        for number, (pixels, label) in enumerate(itertools.islice(zip(*read_fashion(split), strict=True), count)):
            Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
            text = ("txt", FORMS[number % 4].format(GARMENTS[label])) if split == "train" else ("cls", str(label))
            members += [(f"{number}.png", file.getvalue()), (f"{number}.{text[0]}", text[1])]
        write_tar(Path(folder, split, "0.tar"), members)
    put(Path(folder, "test/classnames.txt"), "\n".join(GARMENTS))
    text = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 256}
    transformers.SiglipTextConfig(**text, max_position_embeddings=12).save_pretrained(f"{folder}/text")
    transformers.AutoTokenizer.from_pretrained(SIGLIP).save_pretrained(f"{folder}/text")
    stage = {"kind": "pretrain", "model": {"name": "ViT-Ti/7", "width": 64, "depth": 3, "heads": 4, "mlp": 256}}
    stage |= {"objective": {"name": "siglip", "text": f"{folder}/text", "new_text": True}, "resolution": 28}
    stage |= {"train": "train", "eval": ["test"], "eval_every": 200, "steps": 800, "batch_size": 64}
    datasets = {split: Path(folder, split) for split in ("train", "test")}
    stage |= {"optimizer": {"lr": 1e-3, "weight_decay": 0.01, "warmup_steps": 80}, "augment": {"crop": "none"}}
    summary = LocalRun()(job_of(folder, datasets, **stage))
    print("Zero-shot top-1 by step:", journal.history(summary["stages"]["pre"]["folder"])["test/top1"])


def main():
    parts = {part.__name__: part for part in (stream, step, public, recall, learn)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    torch.set_num_threads(1)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)


if __name__ == "__main__":
    main()
