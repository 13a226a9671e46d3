"""`plan`'s memory against the peak that torch's own tracker finds on fake CUDA tensors."""

import numpy as np
import pytest
import torch

from tests.jobs.samples import trial_of
from tests.model import fake_steps, pairs
from vitrail.jobs.planning.plan import plan
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.jobs.worker.memory import worker_bytes
from vitrail.model.evaluation import knn
from vitrail.model.evaluation.sizes import bank_bytes
from vitrail.pipeline.pack.writer import write_shards


def slow(**stage):
    return pytest.param(stage, marks=pytest.mark.chaos)


SHORT = {"name": "ViT-B/16", "depth": 3}
STAGES = {
    "B/16": {"model": "ViT-B/16"},
    "L/16": slow(model="ViT-L/16"),
    "H/14 at 518 px": slow(model="ViT-H/14", resolution=518, batch_size=8),
    "H/14 at 518 px, recomputed": slow(model="ViT-H/14", resolution=518, batch_size=32, activation_checkpointing=True),
    "R50x1": {"model": "R50x1"},
    "hybrid": slow(model="R50+ViT-B/16"),
    "hybrid, short": {"model": {"name": "R26+ViT-Ti/16", "stages": [1, 1, 1], "depth": 1}, "bf16_residual": True},
    "DINOv2 of timm": slow(model="timm/vit_base_patch14_dinov2", resolution=518, batch_size=16),
    "DINOv2 of timm, short": {"model": {"name": "timm/vit_small_patch14_dinov2", "args": {"depth": 3}}},
    "DINOv2 of transformers": slow(**{"from": "dinov2", "resolution": 224}),
    "ConvNeXt": slow(model="timm/convnext_atto"),
    "Swin": slow(model="timm/swin_tiny_patch4_window7_224"),
    "batch norms": slow(model="timm/resnet18"),
    "recomputed": {"model": SHORT, "activation_checkpointing": True},
    "regularised": {"model": SHORT | {"layer_scale": 0.1, "pool": "mean"}, "dropout": 0.1, "stochastic_depth": 0.1},
    "few images": {"model": SHORT, "batch_size": 4, "ema": 0.9, "optimizer": {"name": "lamb"}},
    "micro-batches": {"model": SHORT, "batch_size": 512, "micro_batch_size": 256, "augment": {"mixup": 0.2}},
    "scoring": slow(model=SHORT, batch_size=4, eval=["train"], eval_every=1, keep_best="train/top1"),
    "frozen": slow(**{"kind": "finetune", "from": "dinov2", "resolution": 224, "freeze_backbone": True}),
    "fp32": slow(model=SHORT, precision="fp32"),
    "bf16 residual": slow(model="ViT-B/16", bf16_residual=True),
    "R50x1, bf16 residual": slow(model="R50x1", bf16_residual=True),
    "mae": {"model": SHORT, "objective": {"name": "mae", "decoder": {"depth": 1}}},
    "dino": {"model": SHORT, "objective": "dino", "batch_size": 64},
    "dino, in micro-batches": slow(model=SHORT, objective="dino", batch_size=256, micro_batch_size=32),
    "dino, L/16": slow(model="ViT-L/16", objective="dino", workers=32, batch_size=2048, parallel="fsdp"),
    "siglip": slow(**{"from": "siglip", "objective": "siglip", "train": "web"}),
    "LiT": slow(**{"from": "siglip", "objective": {"name": "siglip", "freeze": "image"}, "train": "web"}),
    "distilled": slow(model=SHORT, objective={"name": "distill", "teacher": "dinov2", "teacher_resolution": 252}),
    "ddp": slow(model="ViT-B/16", workers=8, batch_size=512),
    "fsdp": slow(model="ViT-B/16", workers=8, batch_size=512, parallel="fsdp"),
}


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    write_shards([(f"{i:03d}", b"P6 1 1 255\nrgb", "ppm", i) for i in range(1000)], str(folder / "data"))

    def dinov2():
        import transformers

        if not (folder / "dinov2").exists():
            transformers.Dinov2Model(transformers.Dinov2Config(image_size=518)).save_pretrained(folder / "dinov2")
            transformers.ViTImageProcessor(size=518).save_pretrained(folder / "dinov2")
        return str(folder / "dinov2")

    def siglip():
        import transformers

        sizes = {"vision_config": {"num_hidden_layers": 3}, "text_config": {"num_hidden_layers": 3}}
        transformers.SiglipModel(transformers.SiglipConfig(**sizes)).save_pretrained(folder / "siglip")
        transformers.SiglipImageProcessor().save_pretrained(folder / "siglip")
        pairs.save_wordpiece(folder / "siglip")
        pairs.write_captioned(folder / "web", 128)
        return str(folder / "siglip")

    def job(stage):
        stage = {"kind": "pretrain", "train": "train", "steps": 9, "batch_size": 128, "compile": False} | stage
        if "from" in stage:
            stage["from"] = siglip() if stage["from"] == "siglip" else dinov2()
        if "teacher" in stage.get("objective", {}):
            stage["objective"] = stage["objective"] | {"teacher": dinov2()}
        datasets = {"train": str(folder / "data"), "web": str(folder / "web")}
        return {"name": "job", "output": str(folder / "out"), "datasets": datasets, "stages": {"pre": stage}}

    return job


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_plan_is_never_below_the_peak_and_within_a_tenth_of_it(on_fake_cuda, job_of, stage):
    job = load_job(job_of(stage))
    trials = resolve(job, Assets(job))
    planned = plan(job, Assets(job), trials)["stages"]["pre"]["memory_bytes_per_worker"]
    peak = on_fake_cuda(fake_steps.peak, trials["pre"][0].task, stage.get("workers", 1))
    print(f"plan {planned / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {planned / peak:.3f}")
    assert peak <= planned <= 1.1 * peak


def test_a_knn_bank_is_counted_as_it_is_held():
    """On the CPU, since a search reads its result back."""
    samples, width, queries = 100_000, 128, 8
    with fake_steps.Tracker() as tracker:
        bank = knn.Bank(type("World", (), {"size": 1}), most_labels=1)
        for ids in np.arange(samples).reshape(-1, 1000):
            bank.add(torch.randn(len(ids), width), ids, np.zeros((len(ids), 1), np.int32))
        bank.nearest(torch.randn(queries, width), 20)
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert bank_bytes(samples, width, 1, queries) == pytest.approx(peak, rel=0.05)


def test_plan_adds_each_workers_share_of_the_bank(job_of):
    def planned(workers, **stage):
        task = trial_of(job_of({"model": SHORT, "batch_size": 2, "micro_batch_size": 100, **stage})).task
        return worker_bytes(task, workers, workers)

    for workers in (1, 2):
        with_bank = planned(workers, probes={"near": {"kind": "knn", "train": "train", "eval": ["train"]}})
        bank = bank_bytes(1000 // workers, 768, 1, 100)
        assert with_bank - planned(workers, eval=["train"]) == pytest.approx(bank, rel=0.03)
