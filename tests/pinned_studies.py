"""Five small studies whose output directories are kept in tests/reference/pinned.

They pin cache keys, results.csv and verdict.json against changes that should alter no behaviour. After a change that is
meant to alter one, write them again with `python -m tests.pinned_studies`, and review the difference.
"""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import torch

import cfg_core
from tests.support import REFERENCE_DIRECTORY

PINNED_DIRECTORY = REFERENCE_DIRECTORY / "pinned"
COMMON_SETTINGS = {
    "data.source": "digits",
    "engine": "local",
    "tracking": False,
    "train.cpus": 1,
    "sample.count": 40,
    "sample.w": [1, 2, 3],
    "score.features": "raw",
    "score.judge": "user_code.py:build_judge",
    "score.min_accuracy": 0.2,
    "score.confirm": False,
}
TRAINING_SETTINGS = {
    "model.width": 8,
    "model.depth": 1,
    "train.steps": 100,
    "train.bf16": False,
    "sweep.p": 0.1,
    "sweep.schedule": "linear",
    "sweep.seeds": 1,
    "sample.steps": 2,
}
STUDY_SETTINGS = {
    "trained": TRAINING_SETTINGS | {"sweep.p": [0.1, 0.5], "sweep.seeds": 2, "score.confirm": True},
    "callable": {
        "model.pretrained": "user_code.py:build_velocity",
        "model.schedule": "cosine",
        "model.predicts": "velocity",
        "model.null_label": 10,
        "sample.steps": 4,
    },
    "pipeline": {
        "model.pretrained": "dit",
        "model.classes": list(range(10)),
        "sample.options.num_inference_steps": 2,
        "score.min_accuracy": 0,
    },
    "joint_search": TRAINING_SETTINGS | {"sample.w": [1.5, 3], "sample.shift": {"search": [0.5, 2]}},
    "custom_rule": TRAINING_SETTINGS
    | {"sample.guidance": ["cfg", {"name": "user_code.py:clip_guidance", "limit": 0.5}]},
}


def run_study(name):
    """Run the pinned study `name` in the working directory, which must contain user_code.py and the pipeline."""
    return cfg_core.run(COMMON_SETTINGS | STUDY_SETTINGS[name] | {"name": name, "out": name})


def save_pipeline(directory):
    """Save the small DiT pipeline that the "pipeline" study evaluates."""
    from tests.models.external.pipelines import build_dit

    torch.manual_seed(0)
    build_dit(classes=1000).save_pretrained(directory)


def write_pinned_studies():
    """Regenerate every pinned output directory, without its reports and machine-specific paths."""
    with chdir(PINNED_DIRECTORY):
        if not Path("dit").exists():
            save_pipeline("dit")
        for name in STUDY_SETTINGS:
            shutil.rmtree(name, ignore_errors=True)
            run_study(name)
            shutil.rmtree(f"{name}/history", ignore_errors=True)
            for file_name in ("report.html", "summary.md", "summary.tex", "study.yaml", "placement.json", ".lock"):
                Path(name, file_name).unlink(missing_ok=True)
            for path in Path(name).rglob("*.json"):
                text = path.read_text().replace(f"{Path.cwd()}{os.sep}", "")
                path.write_text(text.replace(str(Path.cwd()), "."))


if __name__ == "__main__":
    write_pinned_studies()
