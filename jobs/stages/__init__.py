"""The kinds of stage. Each has its keys, makes its task, and says what a worker runs."""

from vitrail.jobs.stages import curate, evaluate, fewshot, knn, predict, stage, train, zeroshot

KINDS: dict[str, type[stage.Stage]] = {
    "pretrain": train.Pretrain,
    "finetune": train.Finetune,
    "fewshot": fewshot.Fewshot,
    "knn": knn.Knn,
    "zeroshot": zeroshot.Zeroshot,
    "evaluate": evaluate.Evaluate,
    "predict": predict.Predict,
    "curate": curate.Curate,
}
