"""The dtype in which each component of a diffusers pipeline is loaded."""

from collections.abc import Mapping
from pathlib import Path

from cfg_core.errors import InputError
from cfg_core.models.external.pipeline_files import PipelineDirectory
from cfg_core.utils.formatting import format_config_value


def resolve_dtypes(
    directory: PipelineDirectory, requested: str | Mapping[str, str] | None, uses_gpu: bool
) -> dict[str, str]:
    """Return the name of a torch dtype for each component that has weights.

    Args:
        directory: The pipeline's files.
        requested: The value of `model.dtype`. Components that a mapping omits get their default.
        uses_gpu: Whether to apply the defaults for a GPU, and not those for a CPU.

    Raises:
        InputError: If `requested` names a component that the pipeline does not have.
    """
    if isinstance(requested, str):
        return dict.fromkeys(directory.weight_files, requested)

    for component in requested or {}:
        if component not in directory.weight_files:
            raise InputError(
                f"model.dtype.{component}: {directory.class_name} has no such component with weights. "
                f"Use one of {format_config_value(list(directory.weight_files))}."
            )
    return _get_default_dtypes(directory, uses_gpu) | dict(requested or {})


def _get_default_dtypes(directory: PipelineDirectory, uses_gpu: bool) -> dict[str, str]:
    """Return the default dtype name of each component that has weights.

    On a CPU it is float32. On a GPU it is float16 for U-Net and DiT pipelines, and bfloat16 for others. A Sana
    transformer that was trained in float16 uses float16 on every device.
    """
    # The authors of the U-Nets and of DiT recommend float16. Later transformers can overflow in it.
    supports_float16 = "unet" in directory.weight_files or directory.class_name == "DiTPipeline"
    gpu_dtype = "float16" if supports_float16 else "bfloat16"
    dtypes = dict.fromkeys(directory.weight_files, gpu_dtype if uses_gpu else "float32")
    if _is_float16_sana(directory):
        dtypes["transformer"] = "float16"
    return dtypes


def _is_float16_sana(directory: PipelineDirectory) -> bool:
    """Return True for a Sana transformer that was trained in float16, and so requires float16 on every device.

    It relies on its attention output being clipped to ±65504, which diffusers does only in float16. No config states
    the training dtype, so the bfloat16 checkpoints are recognised by their architecture, their name or their files.
    """
    config = directory.denoiser_config
    is_sana_1_5 = bool(config.get("qk_norm"))
    if config.get("_class_name") != "SanaTransformer2DModel" or is_sana_1_5:
        return False

    repository = directory.repository
    names = [Path(repository.name).name, *repository.list_files("transformer")]
    if any("bf16" in name.lower() for name in names):
        return False
    if not repository.is_local:
        return True
    stored_dtypes = repository.validate_weights(directory.weight_files["transformer"])
    return "BF16" not in stored_dtypes
