"""The kinds of stage. Each has its keys, makes its task, and says what a worker runs."""

from vitrail.jobs.stages import curate, evaluate, fewshot, finetune, knn, predict, pretrain, stage, zeroshot

KINDS: dict[str, type[stage.Stage]] = {
    "pretrain": pretrain.Pretrain,
    "finetune": finetune.Finetune,
    "fewshot": fewshot.Fewshot,
    "knn": knn.Knn,
    "zeroshot": zeroshot.Zeroshot,
    "evaluate": evaluate.Evaluate,
    "predict": predict.Predict,
    "curate": curate.Curate,
}
