"""The keys of `objective: {factory: module:Class}`, and making the user's objective from them."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from vitrail.errors import UserError
from vitrail.job_keys import After, Key, Name, Text
from vitrail.model.families.external import user_code
from vitrail.model.objectives.base import Objective
from vitrail.model.weights.card import Card


def _import_path(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", text):
        raise ValueError(f"should look like my_module:MyObjective, not {text!r}")
    return text


@dataclass(frozen=True, kw_only=True)
class Custom(Objective):
    """It stands for the user's objective only until `update_from_config` has made that."""

    name: str = "custom"
    factory: Annotated[str, After(_import_path)]
    weights: Annotated[dict[Name, Text], Key("sources")] = field(default_factory=dict)
    arguments: Annotated[dict[str, Any], Key("settings")] = field(default_factory=dict)

    @staticmethod
    def expand(given: Any) -> Any:
        """Gather the keys beside `factory` and `sources`, which are the objective's own, under `settings`."""
        if not isinstance(given, dict) or "factory" not in given:
            return given
        ours = {key: given[key] for key in ("factory", "sources") if key in given}
        return {"name": "custom", **ours, "settings": {key: given[key] for key in given if key not in ours}}

    def sources(self) -> dict[str, str]:
        return dict(self.weights)

    def factories(self) -> list[str]:
        return [self.factory]

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> Objective:
        return self._labelled(self._make().update_from_config(start, sources))

    def finish_planning(self, planned: Objective) -> Objective:
        return self._labelled(planned)  # again, since any of the user's methods may have returned a copy

    def _labelled(self, objective: Objective) -> Objective:
        """Mark an objective as the user's own, with the name and the settings that the job gives it."""
        settings = {"factory": self.factory, **self.arguments} | ({"sources": self.weights} if self.weights else {})
        # The user's class may be a frozen dataclass, or have set none of this.
        vars(objective).update(name=self.factory, job_settings=settings)
        return objective

    def _make(self) -> Objective:
        try:
            make = user_code.resolve(self.factory)
        except Exception as error:
            remedy = "Put its module beside the job file, or install its package."
            raise UserError(f"Cannot import the objective {self.factory}: {error!r}. {remedy}") from None
        if not (inspect.isclass(make) and issubclass(make, Objective)):
            raise UserError(f"The objective {self.factory} must be a subclass of vitrail.model.Objective.")
        for method in ("forward", "loss"):
            if getattr(make, method) is getattr(Objective, method):
                raise UserError(f"The objective {self.factory} needs a method `{method}(model, batch, context)`.")
        if make.sources is not Objective.sources:
            raise UserError(
                f"{self.factory} defines `sources`. Name those weights in the job, under objective.sources."
            )
        try:
            return make(**self.arguments)
        except Exception as error:
            given = ", ".join(self.arguments) or "none"
            raise UserError(f"The objective {self.factory} does not take its settings ({given}): {error}") from None
