"""The texts that stand for a class in zero-shot classification."""

import re
from collections.abc import Sequence

DEFAULT_PROMPTS = ("a photo of a {}.",)
_PLACE = re.compile(r"\{c?\}")  # clip-benchmark writes {c}


def check_prompt(prompt: str) -> str:
    """Return a prompt, or raise ValueError if it has no place for the class."""
    if not _PLACE.search(prompt):
        raise ValueError(f"{prompt!r} needs {{}} where the class goes, as in {DEFAULT_PROMPTS[0]!r}")
    return prompt


def texts_for(class_name: str, prompts: Sequence[str]) -> list[str]:
    """Return each prompt with a class's name in its place. A folder's underscores are spaces."""
    words = class_name.replace("_", " ")
    return [_PLACE.sub(lambda _: words, prompt) for prompt in prompts]
