"""The serializable description of how to sample with a verdict's best variant."""

from collections.abc import Mapping
from typing import Any, Self

from cfg_core.analysis.analysis import Analysis
from cfg_core.user_code import UserCode
from cfg_core.utils.base_config import BaseConfig

WINNER_FILE = "winner.json"  # It is stored with the checkpoints in a logged model, which has no output directory.


def build_weight_columns(w: float, later_weights: Mapping[str, float]) -> dict[str, float]:
    """Return guidance weights by their columns: `w`, and then `w.NAME` for each condition in `later_weights`."""
    return {"w": w} | {f"w.{name}": weight for name, weight in later_weights.items()}


class InferenceSpec(BaseConfig):
    """The networks, sampler and weight of the best variant's first seed.

    Logged MLflow models store these fields by name, so none may be renamed or removed.

    Attributes:
        networks: The checkpoint file of each role: "model", "weak" and "guide". An external model has no "model".
        sampler: The serialized sampler.
        steps: The number of solver steps, or None for an adaptive solver.
        rule: The user's custom guidance function, if any.
        w: The recommended guidance weight.
        place: The index of the model among the study's external models.
    """

    networks: dict[str, str]
    sampler: dict[str, Any]
    steps: int | None
    rule: UserCode | None
    w: float
    place: int

    @property
    def weight_columns(self) -> dict[str, float]:
        """The guidance weight of each condition, by its column."""
        return build_weight_columns(self.w, self.sampler.get("later_weights", {}))

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        """Build the spec from `analysis`, which must have exactly one study and a verdict."""
        (study,) = analysis.studies.values()
        verdict = analysis.verdict
        assert verdict is not None
        best_cell = study.find_cell_entry(verdict.best.cells.iloc[0])
        curve = study.manifest.curves[best_cell.curve]

        # All cells of this curve and seed are searched, since a cell at w = 1 lists no auxiliary network.
        networks: dict[str, str] = {}
        for cell in study.manifest.cells:
            if cell.curve == best_cell.curve and cell.seed == best_cell.seed:
                files = {"model": cell.averaged or cell.checkpoint, "weak": cell.weak, "guide": cell.guide}
                networks |= {role: file_name for role, file_name in files.items() if file_name}

        return cls(
            networks=networks,
            sampler=curve.sampler,
            steps=curve.settings["steps"],
            rule=curve.rule,
            w=float(verdict.best_recommendation.point.w),
            place=curve.model,
        )
