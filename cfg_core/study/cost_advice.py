"""Advice on shortening a long study, which names its most expensive stages and the config keys that reduce each."""

from collections.abc import Mapping

from cfg_core.search.plan import Plan
from cfg_core.utils.formatting import format_duration

_LONG_STUDY_SECONDS = 1800
_MIN_STAGE_FRACTION = 0.05  # A stage with a smaller part of the total time gets no advice.


def list_cost_advice(plan: Plan, seconds_by_stage: Mapping[str, float]) -> list[str]:
    """Return a sentence for each expensive stage of `plan`, the longest first, or [] if the study is short."""
    total_seconds = sum(seconds_by_stage.values())
    if total_seconds <= _LONG_STUDY_SECONDS:
        return []

    sentences = []
    for stage, seconds in sorted(seconds_by_stage.items(), key=lambda item: -item[1]):
        if seconds >= _MIN_STAGE_FRACTION * total_seconds:
            remedy = _describe_remedy(plan, stage)
            sentences.append(f"{format_duration(seconds)} for {stage}: {remedy}.")
    if not plan.external_models:
        size_key = " or data.size" if plan.dataset.info.is_images else ""
        sentences.append(f"To shorten the whole study, lower sweep.seeds{size_key}, or list fewer values of sweep.p.")
    return sentences


def _describe_remedy(plan: Plan, stage: str) -> str:
    """Return the changes to the config of `plan` that shorten `stage`, which is a stage of `CostEstimate`."""
    if stage == "training":
        return "lower train.steps or train.batch_size"

    sample = plan.config.sample
    keys = [f"sample.count (now {plan.evaluation_spec.count:,})"]
    if stage.startswith("sampling"):
        keys.append("sample.passes" if sample.passes else "sample.steps")
    remedies = [f"lower {' or '.join(keys)}"]
    if isinstance(sample.w, tuple) and len(sample.w) > 1:
        remedies.append(f"list fewer than {len(sample.w)} values of sample.w")
    if stage == "features":
        remedies.append("choose cheaper score.features")
    return ", or ".join(remedies)
