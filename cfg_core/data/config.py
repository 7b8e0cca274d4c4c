"""The `data` section of a study's config, and the limits on the size of samples."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from cfg_core.utils.base_config import BaseConfig

MAX_IMAGE_SIDE = 1024  # pixels
MAX_VECTOR_LENGTH = 8192
MAX_CONDITION_COUNT = 4
CAPTION_COLUMN_NAMES = ("caption", "text", "prompt")
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")

_LABEL_CONDITION_NAME = "label"
# The keys of the mappings in sample.w and sweep.p.
_RESERVED_CONDITION_NAMES = ("default", "search", "extend", "start", "range", "log")

ResizeMethod = Literal["adm", "area"]
ConditionKind = Literal["class", "caption", "vector", "image"]


def _parse_column_names(names: Any) -> tuple[str, ...]:
    """Return the distinct names as strings. A single name needs no list, and a name may be a number."""
    if names is None:
        return ()
    if not isinstance(names, list | tuple):
        names = [names]
    return tuple(dict.fromkeys(map(str, names)))


def _validate_range_order(pixel_range: tuple[float, float] | None) -> None:
    """Raise ValueError if `pixel_range`, the pixel values of (black, white), is set and is not increasing."""
    if pixel_range and pixel_range[0] >= pixel_range[1]:
        black, white = pixel_range
        raise ValueError(
            f"range=[{black:g},{white:g}] is not increasing. Set range to [black, white], with black < white."
        )


ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_parse_column_names)]


class ConditionConfig(BaseConfig):
    """One entry of `data.conditions`. Users write either the name alone, or a mapping."""

    name: str = Field(
        description="The condition's name in `sweep.p.NAME`, `sample.w.NAME` and the results. It starts with a "
        "letter, and has only letters, digits, `_` and `-`. It cannot be `default`, `search`, `extend`, "
        "`start`, `range` or `log`."
    )
    columns: ColumnNames = Field(
        (), description="The column or array to read, if it is not called `name`. Several columns form one vector."
    )
    kind: ConditionKind | None = Field(
        None, description="`class`, `caption`, `vector` or `image`. It is inferred from the column by default."
    )
    downsample: int | None = Field(
        None,
        ge=2,
        description="Derives the condition from the sample, by averaging square blocks of this side. It must divide "
        "both sides of the sample.",
    )
    range: tuple[float, float] | None = Field(
        None, description="The pixel values `[black, white]` of an image condition. The default is `data.range`."
    )

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        """Raise ValueError if `name` cannot be part of a config key, or if the options contradict each other."""
        if not re.fullmatch(r"[^\W\d][\w-]*", self.name) or self.name in _RESERVED_CONDITION_NAMES:
            raise ValueError(
                f"{self.name!r} cannot name a condition. A name starts with a letter, has only letters, digits, _ and "
                f"-, and is none of {', '.join(_RESERVED_CONDITION_NAMES)}. "
                f"Write {{name: NAME, columns: {self.name!r}}}."
            )
        if self.downsample and (self.columns or self.range):
            raise ValueError(f"{self.name} is derived from the sample by downsample. Remove its columns and range.")
        if (self.downsample or self.range) and self.declared_kind != "image":
            raise ValueError(f"{self.name} is a {self.declared_kind}, but downsample and range apply only to images.")
        if len(self.columns) > 1 and self.declared_kind != "vector":
            raise ValueError(f"{self.name} has kind={self.declared_kind}, but only a vector can have several columns.")
        _validate_range_order(self.range)
        return self

    @property
    def declared_kind(self) -> ConditionKind | None:
        """The kind that the options or a column name such as edit_prompt imply, or None if the cells determine it."""
        if self.kind:
            return self.kind
        if len(self.columns) > 1:
            return "vector"
        if self.downsample or self.range:
            return "image"
        last_word = re.split(r"[\W_]", (self.columns or (self.name,))[0].lower())[-1]
        return "caption" if last_word.removesuffix("s") in CAPTION_COLUMN_NAMES else None

    @property
    def is_source_label(self) -> bool:
        """Whether it is the source's class label, which may be a column, the array y or the name of a directory."""
        is_named_label = (self.columns or (self.name,)) == (_LABEL_CONDITION_NAME,)
        return is_named_label and self.declared_kind in (None, "class")

    @property
    def column_names(self) -> tuple[str, ...]:
        """The columns whose cells form the condition. Empty for the source's label and for a derived condition."""
        if self.downsample or self.is_source_label:
            return ()
        return self.columns or (self.name,)

    def format_with(self, option: str, value: str) -> str:
        """Format this entry as users write it, with `option` set to `value`, for the remedy in an error."""
        columns = f" columns: [{', '.join(self.columns)}]," if self.columns else ""
        return f"{{name: {self.name},{columns} {option}: {value}}}"


class DataConfig(BaseConfig):
    """The location of a study's data, and how to decode it."""

    source: str = Field(
        "digits",
        min_length=1,
        description="The name of a built-in data set, a path, or `hf://owner/name`. From Python, it may also be "
        "data in memory.",
    )
    size: int | None = Field(
        None,
        ge=2,
        le=MAX_IMAGE_SIDE,
        description="The side in pixels to which images are resized and cropped. The default is the images' own "
        "size, up to 64, or up to 256 with a pipeline, a sampler, finished samples or a codec.",
    )
    channels: Literal[1, 3] | None = Field(
        None, description="The number of image channels, 1 or 3. The default is the images' own."
    )
    flips: bool = Field(False, description="Whether training flips images horizontally at random.")
    held_out: float = Field(
        0.2,
        gt=0,
        le=0.5,
        description="The fraction of each class to hold out if the source has no held-out split, up to about 10,000 "
        "samples in all.",
    )
    label_column: str | None = Field(
        None,
        description="The column of class labels in a table, a metadata file or a Parquet file. It is found by name "
        "by default.",
    )
    caption_column: str | Literal[False] | None = Field(
        None, description="The column of captions. It is found by name by default, and `false` ignores captions."
    )
    text_encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="The hub name or the directory of the model that embeds captions.",
    )
    range: tuple[float, float] | None = Field(
        None,
        description="The pixel values `[black, white]` of arrays, and of images with more than 8 bits. They are "
        "inferred by default.",
    )
    channels_last: bool | None = Field(
        None,
        description="Whether an array is (N, H, W, C), or (N, T, D) for series. It is inferred for images by default.",
    )
    skip_bad: bool = Field(
        False,
        description="Whether to skip unreadable images and incomplete rows, and list them. By default, they are "
        "errors.",
    )
    prompts: str | None = Field(
        None, description="A text file with one prompt on each line, for a pipeline, a sampler or finished samples."
    )
    kind: Literal["images", "values"] | None = Field(
        None, description="Whether an array holds `images` or `values`. It is required if the array could hold either."
    )
    condition_columns: ColumnNames = Field(
        (), description="The numeric columns or arrays that form a vector condition, in place of labels and captions."
    )
    numbered_classes: bool = Field(
        False, description="Whether numbered directories are classes even if they look like shards."
    )
    resize: ResizeMethod = Field(
        "adm", description="The resampling filter, `adm` or `area`. A stored study keeps the filter that it began with."
    )
    conditions: tuple[ConditionConfig, ...] = Field(
        (),
        description="Up to four conditions, in order. Each is a name or a mapping. The default is the source's "
        "labels or captions.",
    )

    format_1_fields = (
        "source size channels flips held_out label_column caption_column text_encoder range channels_last skip_bad"
    )

    @field_validator("conditions", mode="before")
    @classmethod
    def _parse_conditions(cls, entries: Any) -> list[Any]:
        """Return `entries` as a list in which each name is a mapping. A single entry needs no list."""
        if entries is None:
            return []
        if not isinstance(entries, list | tuple):
            entries = [entries]
        return [entry if isinstance(entry, Mapping | ConditionConfig) else {"name": entry} for entry in entries]

    @field_validator("conditions")
    @classmethod
    def _validate_conditions(cls, conditions: tuple[ConditionConfig, ...]) -> tuple[ConditionConfig, ...]:
        """Return `conditions`, or raise ValueError if they are too many, or share a name or a column."""
        if len(conditions) > MAX_CONDITION_COUNT:
            raise ValueError(
                f"has {len(conditions)} conditions, but the limit is {MAX_CONDITION_COUNT}. "
                "Combine numeric columns into one vector, as in {name: pose, columns: [x, y]}."
            )
        used_names: set[str] = set()
        for condition in conditions:
            names = {condition.name, *condition.columns}
            if names & used_names:
                raise ValueError(f"two conditions use {min(names & used_names)!r}. Use each name and column once.")
            used_names |= names
        return conditions

    @property
    def condition_cell_columns(self) -> list[str]:
        """The columns or arrays that `conditions` are read from, in order."""
        return list(chain.from_iterable(condition.column_names for condition in self.conditions))

    @property
    def has_channels_last_values(self) -> bool:
        """Whether samples with several axes are values whose channels are moved from the last axis to the first."""
        return self.kind == "values" and bool(self.channels_last)

    @property
    def reads_labels(self) -> bool:
        """Whether the source's labels are read. Beside a single caption, they are read to score the samples."""
        if not self.conditions:
            return not self.condition_columns
        is_single_caption = [condition.declared_kind for condition in self.conditions] == ["caption"]
        return is_single_caption or any(condition.is_source_label for condition in self.conditions)

    @model_validator(mode="after")
    def _validate_single_condition_type(self) -> Self:
        """Raise ValueError if `conditions` or `condition_columns` is set with another key that selects conditions."""
        for key in ("condition_columns", "caption_column"):
            if self.conditions and getattr(self, key):
                raise ValueError(f"{key} conflicts with conditions. Name its columns in conditions, and remove {key}.")
        for key in ("label_column", "caption_column"):
            column = getattr(self, key)
            if self.condition_columns and column:
                raise ValueError(
                    f"{key}={column} conflicts with condition_columns=[{','.join(self.condition_columns)}], "
                    "which replaces labels and captions. Remove one of the two keys."
                )
        return self

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        """Raise ValueError if `range` is set and is not increasing."""
        _validate_range_order(self.range)
        return self
