"""The `distill` section of a study's config."""

from typing import Annotated

from pydantic import Field, field_validator

from cfg_core.flow.students import MAX_REPEAT_COUNT, MAX_STUDENT_STEPS
from cfg_core.utils.base_config import BaseConfig, Number, OneOrMany, PositiveCount

_MAX_TRAJECTORY_COUNT = 10_000_000


class DistillConfig(BaseConfig):
    """The students that `cfg-core distill` trains. None selects a default based on the teacher."""

    steps: OneOrMany[Annotated[PositiveCount, Field(le=MAX_STUDENT_STEPS)]] = Field(
        (1, 2, 4), description="The number of solver steps of each student, up to 64."
    )
    trajectories: Annotated[PositiveCount, Field(le=_MAX_TRAJECTORY_COUNT)] | None = Field(
        None,
        description="The number of teacher trajectories that the students share, rounded up to a multiple of 128. "
        "The default is a tenth of `train_steps` × `batch_size`, up to 100,000.",
    )
    train_steps: PositiveCount | None = Field(
        None,
        description="The optimizer steps of each student. The default is the teacher's, up to 1,500, or a quarter "
        "of the teacher's if that is more. It is 1,500 for a teacher that was trained elsewhere.",
    )
    batch_size: PositiveCount | None = Field(
        None,
        description="The batch size, summed over all workers. The default is the teacher's, or 64 for a teacher "
        "that was trained elsewhere.",
    )
    lr: Annotated[Number, Field(gt=0)] | None = Field(
        None,
        description="The peak learning rate. The default is the teacher's, or 0.0001 for a teacher that was trained "
        "elsewhere.",
    )
    repeats: Annotated[PositiveCount, Field(ge=2, le=MAX_REPEAT_COUNT)] | None = Field(
        None,
        description="The maximum number of independent noise sets on which students are compared with the teacher. "
        "The default gives 40,000 samples, and lies between 12 and 80.",
    )

    @field_validator("steps")
    @classmethod
    def _sort_steps(cls, steps: tuple[int, ...]) -> tuple[int, ...]:
        """Return `steps` in ascending order, which is that of the students' cost."""
        return tuple(sorted(steps))
