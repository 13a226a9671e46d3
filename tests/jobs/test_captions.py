"""Learning from captions, and the stages and commands that use image-text weights, against transformers."""

import contextlib
import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests import drawings
from tests.jobs import local
from tests.jobs.samples import TINY, curve, finetune, first_inputs, task_of, trial_of
from tests.jobs.test_dino import learner_of
from tests.jobs.test_objectives import run_all, run_until_killed
from tests.model import libraries, pairs
from tests.pipeline.archives import contents, index_of, picture, plain, put, tree, write_tar
from vitrail.errors import UserError
from vitrail.jobs.commands import weights as commands
from vitrail.jobs.output import journal, scores
from vitrail.jobs.report.page import write_report
from vitrail.model.evaluation import retrieval
from vitrail.model.training import checkpoint_store
from vitrail.model.training.settings import Execution
from vitrail.model.weights.store import open_weights
from vitrail.model.weights.text import load_text_tower, text_side_of

NEW_VIT = TINY | {"name": "ViT-Ti/8"}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for make in (pairs.siglip, pairs.clip, pairs.bert, pairs.distilbert):
        pairs.save(make, folder / make.__name__)
    libraries.save(libraries.dinov2, folder / "dinov2")
    pairs.write_captioned(folder / "web", 150, lines=2, empty=[5, 60])
    pairs.write_captioned(folder / "pairs", 41, lines=3, seed=2, empty=[9])
    return folder


@pytest.fixture
def job(assets, drawn, tmp_path):
    def make(objective="siglip", start="siglip", **settings):
        objective = {"name": objective} if isinstance(objective, str) else dict(objective)
        if "text" in objective:
            objective["text"] = str(assets / objective["text"])
        stage = {"kind": "pretrain", "objective": objective, "train": "web", "steps": 8, "batch_size": 22}
        stage |= {"from": str(assets / start)} if start else {"model": NEW_VIT, "resolution": 32}
        datasets = {"web": str(assets / "web"), "pairs": str(assets / "pairs")}
        datasets |= {"train": str(drawn / "train"), "test": str(drawn / "test")}
        stages = {"pre": stage | {"log_every": 1} | settings}
        return {"name": "job", "output": str(tmp_path / "out"), "datasets": datasets, "stages": stages}

    return make


def scoring_job(job, assets, start, **stage):
    return job() | {"stages": {"pre": {"kind": "zeroshot", "from": str(assets / start)} | stage}}


@torch.no_grad()
def librarys_outputs(folder, jpegs, texts):
    """What a user of transformers gets from a folder."""
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    tokens = tokenizer(texts, padding="max_length", max_length=pairs.LENGTH, truncation=True, return_tensors="pt")
    tokens.pop("token_type_ids", None)
    return model.eval()(**pixels, **tokens)


@pytest.mark.parametrize("passes", [1, 5])
@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_the_first_loss_and_all_gradients_are_transformers(job, assets, tmp_path, monkeypatch, name, passes):
    task = task_of(job(name, name, seed=3), tmp_path)
    inputs = first_inputs(task)
    assert inputs.weights.all()
    with learner_of(task) as learner:
        monkeypatch.setattr(learner.optimizer, "update", lambda _: torch.zeros(()))
        total, count, *_ = learner.step(1, inputs.tensors | {"weights": inputs.weights}, passes)
    model = transformers.AutoModel.from_pretrained(assets / name).eval()
    theirs = model(input_ids=inputs.tensors["tokens"].long(), pixel_values=inputs.images, return_loss=True).loss
    theirs.backward()
    assert (total / count).item() == pytest.approx(theirs.item(), abs=1e-4)
    ours = learner.replica.model
    found = dict(ours.backbone.network.named_parameters("vision_model"))
    found |= dict(ours["tower"].named_parameters("text_model"))
    found |= dict(ours["image_projection"].named_parameters("visual_projection"))
    found |= dict(ours.aux_modules.named_parameters())
    for key, parameter in model.named_parameters():
        gradient = found[key].grad.reshape(parameter.shape)
        assert (gradient - parameter.grad).abs().max() <= 1e-5 * max(1, parameter.grad.abs().max()), key


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.chaos)


FSDP = Execution(parallel="fsdp", micro_batch_size=4)
LIT = {"name": "siglip", "text": "bert", "freeze": "image"}


@pytest.mark.parametrize(
    ("objective", "start", "execution", "settings"),
    [
        ("siglip", "siglip", FSDP, {}),
        ({"name": "clip", "text": "bert"}, None, FSDP, {"dropout": 0.1, "batch_size": 4}),
        slow("clip", "clip", FSDP, {"ema": 0.9}),
        slow(LIT, "dinov2", Execution(micro_batch_size=4, activation_checkpointing=True), {}),
        slow(LIT, "dinov2", FSDP, {"optimizer": {"name": "muon"}}),
        slow({"name": "siglip", "freeze": "text"}, "clip", Execution(micro_batch_size=3), {}),
        slow("siglip", "siglip", Execution(micro_batch_size=4, compile=True), {}),
    ],
)
def test_one_worker_and_three_give_one_curve_through_a_kill(job, tmp_path, objective, start, execution, settings):
    stage = {"checkpoint_every": 4, "eval": ["test", "pairs"], "eval_every": 4, "optimizer": {"lr": 1e-3}}
    one = task_of(job(objective, start, keep_best="test/loss", **stage | settings), tmp_path / "one")
    killed, unbroken = (dataclasses.replace(one, folder=f"{one.folder}-{each}", execution=execution) for each in "ab")
    with contextlib.suppress(FileNotFoundError):  # of the result, which killed workers do not leave
        local.together(3, run_until_killed, killed)
    assert checkpoint_store.latest(f"{killed.folder}/checkpoints").step == 4
    local.together(3, run_all, [killed, unbroken])
    with local.alone() as world:
        local.run(one, world)
    print("largest difference", max(abs(curve(one.folder)[step] - loss) for step, loss in curve(killed.folder).items()))
    assert curve(killed.folder) == pytest.approx(curve(one.folder), abs=1e-4)
    assert curve(killed.folder) == curve(unbroken.folder)
    weights = [load_file(f"{task.folder}/weights/model.safetensors") for task in (killed, unbroken)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert scores.stored(killed)[0] == pytest.approx(scores.stored(one)[0], abs=1e-4)


def test_new_towers_learn_and_their_weights_serve_every_stage(job, local_run, tmp_path):
    probes = {"named": {"kind": "zeroshot", "eval": ["test"], "every": 60}}
    objective = {"name": "clip", "text": "siglip", "new_text": True}
    whole = job(objective, None, steps=120, optimizer={"lr": 3e-3}, probes=probes, augment={"crop": "none"})
    whole["stages"] |= {
        "named": {"kind": "zeroshot", "from": "pre", "eval": ["test", "pairs", "web"], "predictions": True},
        "near": {"kind": "knn", "from": "pre", "train": "train", "eval": ["test"]},
        "tune": finetune(resolution=32),
        "again": {"kind": "finetune", "from": "pre", "objective": "siglip", "train": "web", "steps": 2},
    }
    stages = local_run(whole)["stages"]
    history, named = journal.history(stages["pre"]["folder"]), stages["named"]["metrics"]
    assert named["test/top1"] == history["test/top1"][120] > 0.25
    assert (history["data/bad_samples"][120], named["pairs/count"], named["web/seen"]) == (2, 40, 150)
    assert not Path(stages["tune"]["weights"], "tokenizer").exists()
    local_run(whole)
    assert not local_run.tasks
    write_report([str(tmp_path / "out")])
    assert "image to text R@1" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("tower", ["image", "text"])
def test_a_frozen_tower_stays_as_it_was(job, local_run, assets, tower):
    stage = local_run(job({"name": "clip", "freeze": tower}, "clip", steps=2, optimizer={"lr": 1e-2}))["stages"]["pre"]
    after, before = (open_weights(str(at)) for at in (stage["weights"], assets / "clip"))
    tensors = [dict(w.tensors()) | load_text_tower(w, text_side_of(w)).state_dict() for w in (before, after)]
    moved = {name.partition(".")[0] for name in tensors[0] if not torch.equal(tensors[0][name], tensors[1][name])}
    of_images = {"embeddings", "pre_layrnorm", "encoder", "post_layernorm", "image_projection"}
    assert moved == {"logit_scale"} | (of_images if tower == "text" else {"tower", "text_projection"})


@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_zero_shot_scores_are_transformers_with_the_datasets_own_templates(job, local_run, assets, tmp_path, name):
    random, names = np.random.default_rng(0), [each.replace("-", " ") for each in drawings.CLASSES]
    jpegs = [drawings.jpeg(number % 10, random) for number in range(50)]
    members = [(f"s{n}.{end}", data) for n in range(50) for end, data in (("jpg", jpegs[n]), ("cls", str(n % 10)))]
    write_tar(tmp_path / "wds/test/0.tar", members)
    put(tmp_path / "wds/test/nshards.txt", "1")
    put(tmp_path / "wds/classnames.txt", "\n".join(names))
    put(tmp_path / "wds/zeroshot_classification_templates.txt", "\r\n".join(pairs.FORMS).replace("{}", "{c}"))
    settings = scoring_job(job, assets, name, eval=["wds"], predictions=True)
    settings["datasets"]["wds"] = str(tmp_path / "wds")
    stage = local_run(settings)["stages"]["pre"]
    theirs = librarys_outputs(assets / name, jpegs, [form.format(each) for each in names for form in pairs.FORMS])
    classes = F.normalize(theirs.text_embeds.view(10, len(pairs.FORMS), -1).mean(1))
    logits = transformers.AutoModel.from_pretrained(assets / name).logit_scale.exp() * theirs.image_embeds @ classes.T
    assert pq.read_table(stage["predictions"]["wds"])["prediction"].to_pylist() == logits.argmax(1).tolist()
    assert stage["metrics"]["wds/loss"] == pytest.approx(
        F.cross_entropy(logits, torch.arange(50) % 10).item(), abs=1e-4
    )


def recall_on_workers(world, images, texts, owners):
    retrieval.RETRIEVAL_BLOCK = 16
    ids = torch.arange(world.rank, len(images), 2) if world.rank < 2 else torch.arange(0)
    own = torch.isin(owners, ids)
    found = retrieval.ranks(images[ids], ids, texts[own], torch.searchsorted(ids, owners[own]), world, lambda: None)
    return [retrieval.recalls(each, (1, 5, 10), world)[0] for each in found]


def test_recall_is_a_direct_computations_with_ties_and_a_worker_that_has_nothing():
    generator, owners = torch.Generator().manual_seed(0), torch.arange(70).repeat_interleave(torch.arange(70) % 4 + 1)
    images = F.normalize(torch.randn(70, 8, generator=generator))
    texts = F.normalize(images[owners] + 0.5 * torch.randn(len(owners), 8, generator=generator))
    images[7], texts[20:24] = images[3], texts[0]
    cosines, matches = (images.double() @ texts.double().T).round(decimals=9), torch.arange(70)[:, None] == owners
    expected = []
    for scored, right in ((cosines, matches), (cosines.T, matches.T)):
        in_order = right.gather(1, scored.argsort(dim=1, descending=True, stable=True))
        expected.append([in_order[:, :k].any(1).double().mean().item() for k in (1, 5, 10)])
    assert local.together(3, recall_on_workers, images, texts, owners) == expected


def test_predict_gives_each_pairs_cosine(job, local_run, assets):
    stage = local_run(scoring_job(job, assets, "clip", kind="predict", data=["pairs"]))["stages"]["pre"]
    samples = pairs.write_captioned(assets / "pairs-again", 41, lines=3, seed=2, empty=[9])
    theirs = librarys_outputs(assets / "clip", [jpeg for jpeg, _ in samples], [[*texts, ""][0] for _, texts in samples])
    expected = (theirs.image_embeds * theirs.text_embeds).sum(1).tolist()
    ours = pq.read_table(stage["predictions"]["pairs"])["similarity"].to_pylist()
    assert ours.pop(9) is None
    assert ours == pytest.approx(expected[:9] + expected[10:], abs=1e-4)


def test_the_predict_command_chooses_among_named_classes(assets, tmp_path, capsys):
    image = put(tmp_path / "a.jpg", drawings.jpeg(0, np.random.default_rng(0)))
    commands.predict(str(assets / "siglip"), [str(image)], classes="red disc, blue_square")
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    texts = ["a photo of a red disc.", "a photo of a blue square."]
    expected = librarys_outputs(assets / "siglip", [image.read_bytes()], texts).logits_per_image.softmax(1)[0].tolist()
    found = {name: float(probability) for _, probability, name in rows}
    assert found == pytest.approx({"red disc": expected[0], "blue_square": expected[1]}, abs=2e-4)


@pytest.mark.parametrize(
    ("objective", "start", "written"),
    [
        ("siglip", "siglip", "SiglipModel"),
        ("clip", "clip", "CLIPModel"),
        ({"name": "siglip", "text": "siglip", "new_text": True}, "siglip", "SiglipModel"),
        (LIT, "dinov2", "VisionTextDualEncoderModel"),
        ({"name": "clip", "text": "bert"}, None, "VisionTextDualEncoderModel"),
    ],
)
def test_an_export_is_a_whole_model_that_gives_the_same_cosines(job, local_run, tmp_path, objective, start, written):
    settings = job(objective, start, steps=2, optimizer={"lr": 1e-3}, eval_resize="squash")
    settings["stages"]["cosines"] = {"kind": "predict", "from": "pre", "data": ["pairs"]}
    stages, exported = local_run(settings)["stages"], tmp_path / "exported"
    commands.export(stages["pre"]["weights"], str(exported))
    assert type(transformers.AutoModel.from_pretrained(exported)).__name__ == written
    samples = pairs.write_captioned(tmp_path / "pairs", 8, lines=3, seed=2)
    theirs = librarys_outputs(exported, [jpeg for jpeg, _ in samples], [texts[0] for _, texts in samples])
    ours = pq.read_table(stages["cosines"]["predictions"]["pairs"])["similarity"].to_pylist()
    assert ours[:8] == pytest.approx((theirs.image_embeds * theirs.text_embeds).sum(1).tolist(), abs=1e-4)
    settings["stages"] = {"back": {"kind": "predict", "from": str(exported), "data": ["pairs"]}}
    back = pq.read_table(local_run(settings)["stages"]["back"]["predictions"]["pairs"])["similarity"].to_pylist()
    assert back[:8] == pytest.approx(ours[:8], abs=1e-4)


def test_towers_that_transformers_cannot_join_are_refused(job, local_run, tmp_path):
    weights = local_run(job({"name": "clip", "text": "distilbert"}, None, steps=1))["stages"]["pre"]["weights"]
    with pytest.raises(UserError, match="--backbone-only writes the image tower"):
        commands.export(weights, str(tmp_path / "exported"))
    commands.export(weights, str(tmp_path / "exported"), backbone_only=True)
    shutil.rmtree(f"{weights}/tokenizer")
    with pytest.raises(UserError, match="tokenizer is missing, damaged or changed"):
        text_side_of(open_weights(weights))


def test_images_whose_captions_were_learnt_are_left_out_of_the_scores(job, assets, tmp_path):
    copied = [(f"{key}.jpg", image) for key, image, _ in contents(index_of(assets / "web"))[:3]]
    pairs.write_captioned(tmp_path / "held", 10, seed=5)
    write_tar(tmp_path / "held/00001.tar", copied + [(name.replace("jpg", "txt"), "a disc") for name, _ in copied])
    settings = job(eval=["held"])
    settings["datasets"]["held"] = str(tmp_path / "held")
    [scoring] = trial_of(settings).task.scorings
    assert (scoring.queries[0].samples, scoring.seen) == (10, {"held": {"held/seen": 3}})


def test_the_defaults_keep_a_caption_true_of_its_image(job):
    views = [trial_of(job(**keys)).task.training.sampler.spec.first_view for keys in ({}, {"augment": {"flip": True}})]
    assert [(view.transforms.flip, view.crop.area) for view in views] == [(False, (0.9, 1)), (True, (0.9, 1))]


@pytest.mark.parametrize(
    ("objective", "start", "settings", "message"),
    [
        ("siglip", "dinov2", {}, "needs a text tower, and this network has none"),
        ("siglip", "siglip", {"train": "train"}, "needs captions, and train has none"),
        ("siglip", "siglip", {"augment": {"mixup": 0.2}}, "Leave out `mixup`"),
        ("classify", "siglip", {}, "has captions and no labels"),
        ("siglip", "siglip", {"probes": {"p": {"eval": ["test"], "prompts": ["a cat"]}}}, "where the class goes"),
        ("mae", None, {"probes": {"p": {"kind": "zeroshot", "eval": ["test"]}}}, "needs the text tower"),
        (LIT, None, {}, "would keep a new network's random weights"),
        ({"name": "clip", "text": "dinov2"}, None, {}, "holds no plain text model"),
        ({"name": "clip", "text": "web"}, None, {}, "has no config.json"),
        ({"name": "clip", "text": "bert", "tokens": 99}, None, {}, "the text model takes 12"),
        ({"name": "clip", "new_text": True}, "clip", {}, "is for the model that `text` names"),
    ],
)
def test_what_cannot_work_is_refused(job, objective, start, settings, message):
    with pytest.raises(UserError, match=message):
        trial_of(job(objective, start, **settings))


def test_weights_without_a_tokenizer_still_give_embeddings(job, assets, tmp_path):
    libraries.save(libraries.siglip, tmp_path / "bare")
    assert trial_of(scoring_job(job, tmp_path, "bare", kind="predict", data=["web"], embeddings=True)).task
    with pytest.raises(UserError, match="has no tokenizer"):
        trial_of(scoring_job(job, tmp_path, "bare", eval=["test"]))


@pytest.mark.parametrize("names", [["missile", "cat", "missile"], ["0", "1", "2"]])
def test_clip_benchmarks_class_names_may_repeat_or_be_digits(job, assets, tmp_path, names):
    write_tar(tmp_path / "wds/test/0.tar", plain([0, 1, 2]))
    put(tmp_path / "wds/classnames.txt", "\n".join(names))
    put(tmp_path / "wds/zeroshot_classification_templates.txt", 'the number "{c}"')
    settings = scoring_job(job, assets, "clip", eval=["wds"])
    settings["datasets"]["wds"] = {"shards": str(tmp_path / "wds"), "split": "test"}
    assert trial_of(settings).task.scorings[0].names == tuple(names)


def test_a_folder_of_images_and_a_table_need_no_packing_by_hand(job, tmp_path):
    tree(
        tmp_path / "photos",
        {"a.png": picture(0), "b.png": picture(1), "metadata.csv": "file,alt\na.png,red\nb.png,blue"},
    )
    settings = job(start="clip", batch_size=2)
    settings["datasets"]["web"] = {"images": str(tmp_path / "photos"), "caption": "alt"}
    task = trial_of(settings).task
    assert sorted(task.card.text.tokenizer.decode(first_inputs(task).batch["tokens"])) == ["blue", "red"]


def test_other_outside_weights_have_no_text_side(tmp_path):
    libraries.save(libraries.mae, tmp_path)
    assert text_side_of(open_weights(str(tmp_path))) is None
