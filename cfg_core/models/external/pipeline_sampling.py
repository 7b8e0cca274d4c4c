"""Sampling from a loaded diffusers pipeline, with one seed for each sample."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.models.external.base import SamplerOutput
from cfg_core.models.external.pipeline_dtypes import resolve_dtypes
from cfg_core.models.external.pipeline_files import PipelineDirectory

# The messages of the RuntimeError that torch raises when an operation's inputs differ in dtype.
_DTYPE_MISMATCH_PATTERN = re.compile("same dtype|should be the same|expected scalar type|mixed dtype")


class PipelineSampleFunction:
    """The `SampleFunction` of a diffusers pipeline.

    Each sample equals the pipeline's output for `generator=torch.manual_seed(seed)`, independently of the other
    samples in its batch.

    Args:
        directory: The pipeline's files.
        device: The device to compute on.
        dtypes: The dtype name of each component. If it is empty, the defaults for `device` apply.
        offload: The value of `model.offload`.
        defaults: The arguments of every call, unless its options override them.
        weight_argument: The argument that receives w.
        takes_prompts: Whether the conditions are prompts, and not class labels.
    """

    def __init__(
        self,
        directory: PipelineDirectory,
        device: torch.device,
        *,
        dtypes: Mapping[str, str],
        offload: str | None,
        defaults: Mapping[str, Any],
        weight_argument: str,
        takes_prompts: bool,
    ) -> None:
        uses_gpu = device.type == "cuda"
        self._pipeline = directory.load_pipeline(device, dtypes or resolve_dtypes(directory, None, uses_gpu), offload)
        self._dtypes = dtypes
        self._weight_argument = weight_argument
        self._guidance_offset = directory.guidance_offset
        self._condition_argument = "prompt" if takes_prompts else "class_labels"
        self._cuda_devices = [device] if uses_gpu else []
        self._uses_global_rng = False

        self._defaults = dict(defaults)
        if "use_resolution_binning" in defaults and directory.call_arguments["height"]:
            # Sana defaults to 1024 pixels for every model, and relies on binning to select the training resolution.
            image_size = directory.denoiser_config["sample_size"] * self._pipeline.vae_scale_factor
            self._defaults.update(height=image_size, width=image_size)

    def __call__(self, conditions: list[Any], seeds: list[int], w: float, **options: Any) -> SamplerOutput:
        """Generate one image for each of `conditions` and `seeds`. The global random state is preserved.

        If the pipeline draws from torch's global generator, this batch is generated again, and it and all later batches
        take one seeded pipeline call for each sample.
        """
        options = self._defaults | options
        options[self._weight_argument] = float(w - self._guidance_offset)
        if options.get("complex_human_instruction") is True:
            del options["complex_human_instruction"]  # The pipeline then uses its default instruction.

        with torch.random.fork_rng(self._cuda_devices), warnings.catch_warnings(action="ignore"):
            if not self._uses_global_rng:
                initial_state = self._get_global_rng_state()
                generators = [torch.Generator().manual_seed(seed) for seed in seeds]
                output = self._run_pipeline(conditions, generators, options)
                if torch.equal(initial_state, self._get_global_rng_state()):
                    return output
                # The scheduler adds noise without the generators, so each sample requires a separate, seeded call.
                self._uses_global_rng = True

            outputs = [
                self._run_pipeline([condition], [torch.manual_seed(seed)], options)
                for condition, seed in zip(conditions, seeds, strict=True)
            ]
        return SamplerOutput(
            values=torch.cat([output.values for output in outputs]),
            blocked=torch.cat([output.blocked for output in outputs]),
        )

    def _get_global_rng_state(self) -> Tensor:
        """Return the concatenated states of torch's default CPU generator and of the pipeline's GPU generator."""
        cuda_states = [torch.cuda.get_rng_state(device) for device in self._cuda_devices]
        return torch.cat([torch.get_rng_state(), *cuda_states])

    def _run_pipeline(
        self, conditions: list[Any], generators: list[torch.Generator], options: Mapping[str, Any]
    ) -> SamplerOutput:
        """Call the pipeline once, on a batch with one generator for each condition.

        A negative prompt in `options` is repeated for each condition. A dtype mismatch between components with
        different configured dtypes raises an `InputError`.
        """
        arguments = dict(options)
        for name, value in options.items():
            if name.startswith("negative_prompt") and value is not None:
                arguments[name] = [value] * len(conditions)
        arguments[self._condition_argument] = conditions

        vae = getattr(self._pipeline, "vae", None)
        try:
            with nullcontext() if vae is None else _wrap_vae_decode(vae):
                output = self._pipeline(**arguments, generator=generators, output_type="np")
        except torch.OutOfMemoryError:
            self._pipeline.maybe_free_model_hooks()  # This offloads the component that was running.
            raise
        except RuntimeError as error:
            has_mixed_dtypes = len(set(self._dtypes.values())) > 1
            if not has_mixed_dtypes or not _DTYPE_MISMATCH_PATTERN.search(str(error)):
                raise
            raise InputError(
                f"model.dtype: this pipeline does not cast between the dtypes {self._dtypes} ({error}). "
                "Set the same dtype for its text encoders and its U-Net or transformer."
            ) from None
        return _convert_output(output)


def _convert_output(output: Any) -> SamplerOutput:
    """Convert a pipeline's float images (N, H, W, C) in [0, 1] to uint8 (N, C, H, W), with their safety flags.

    If any value is NaN or infinite, the whole batch stays float, so that the evaluation task can report it.
    """
    images = torch.from_numpy(np.asarray(output.images)).permute(0, 3, 1, 2).contiguous()
    # Quantization would turn NaN into black, so non-finite images stay floats, which the evaluation task reports.
    if images.isfinite().all():
        images = (255 * images).round().byte()

    is_blocked = output.get("nsfw_content_detected") or output.get("nsfw_detected") or [False] * len(images)
    return SamplerOutput(values=images, blocked=torch.tensor(is_blocked))


class _DecodeOutOfMemoryError(Exception):
    """Wraps the VAE's torch.OutOfMemoryError, which Sana's pipeline would catch before reading an unset variable."""


@contextmanager
def _wrap_vae_decode(vae: Any) -> Iterator[None]:
    """Patch `vae.decode` within the block, so that it casts latents to the VAE's dtype.

    Its out-of-memory errors bypass the pipeline's handlers. The method and the VAE's dtype are restored on exit.
    """
    original_decode = vae.decode
    original_dtype = vae.dtype

    def decode_latents(latents: Tensor, *arguments: Any, **options: Any) -> Any:
        """Decode `latents` in the VAE's dtype, and wrap an out-of-memory error so that the pipeline cannot catch it."""
        try:
            return original_decode(latents.to(vae.dtype), *arguments, **options)
        except torch.OutOfMemoryError as error:
            raise _DecodeOutOfMemoryError(str(error)) from None

    vae.decode = decode_latents
    try:
        yield
    except _DecodeOutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    finally:
        del vae.decode
        # SDXL upcasts its VAE to float32 for decoding, and does not cast it back after an out-of-memory error.
        if vae.dtype != original_dtype:
            vae.to(original_dtype)
