"""The files of a diffusers pipeline: reading its configs, hashing its weights and loading it."""

import inspect
import warnings
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from cfg_core.errors import InputError
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY, list_components, read_config
from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.extras import get_installed_versions, import_extra
from cfg_core.utils.file_digests import compute_path_digest
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.hub import METADATA_PATTERNS, ModelRepository, pin_revision, wrap_load_errors
from cfg_core.utils.weight_files import INDEX_PATTERN, Library, WeightFiles

DIT_CLASS_COUNT = 1000  # DiTPipeline also uses this value as the null label, for every model.
_INDEX_FILE = "model_index.json"
_STANDARD_LIBRARIES = ("diffusers", "transformers")
# The arguments that identify an image-to-image, inpainting, ControlNet or video pipeline.
_UNSUPPORTED_TASK_ARGUMENTS = {"strength", "mask_image", "control_image", "num_frames"}
# The pipelines whose guidance_scale is w − 1.
_ZERO_BASED_PIPELINES = ("ZImagePipeline", "Krea2Pipeline")
# Classes without weights. Some of their names no longer exist in transformers, and only diffusers can resolve them.
_PREPROCESSOR_SUFFIXES = ("Tokenizer", "TokenizerFast", "Processor", "FeatureExtractor")
# Additional copies of the weights, such as model.fp16.safetensors.
_WEIGHT_VARIANT_PATTERN = "*.*.safetensors"


def is_pipeline(source: str) -> bool:
    """Return True if the directory or hub name `source` contains a pipeline that is sampled by calling it.

    A pipeline with a `UNet2DModel` does not count, because cfg-core samples that network with its built-in solvers.
    """
    index_path = _download_configs(source).directory / _INDEX_FILE
    if not index_path.is_file():
        return False
    components = list_components(read_config(index_path))
    return all(class_name != "UNet2DModel" for _, class_name in components.values())


def _download_configs(source: str) -> ModelRepository:
    """Return the repository of `source`, after downloading only its config and index files if it is on the hub.

    For a hub name, it also disables the hub's progress bars in this process.
    """
    if not Path(source).is_dir():
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    return ModelRepository(source, PRETRAINED_KEY, (_INDEX_FILE, "*config.json", INDEX_PATTERN))


def _import_diffusers() -> ModuleType:
    """Import diffusers, and disable its warnings and progress bars and those of transformers."""
    for name in ("transformers", "diffusers"):
        library = import_extra(name, "hub")
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    return library


class PipelineDirectory:
    """The files of a diffusers pipeline. Only its configs are downloaded before `load_pipeline` is called.

    Args:
        source: A local directory, or a model name on the hub.

    Attributes:
        repository: The local or remote repository that contains the files.
        model_index: The contents of model_index.json.
        class_name: The name of the pipeline's class in diffusers.

    Raises:
        InputError: If loading the pipeline would run code from the repository.
    """

    def __init__(self, source: str) -> None:
        self.repository = _download_configs(source)
        self._source = source
        self._path = self.repository.directory
        self.model_index = read_config(self._path / _INDEX_FILE)
        self.class_name = str(self.model_index.get("_class_name"))
        self._components = list_components(self.model_index)
        self._validate_no_custom_code()

    @cached_property
    def call_arguments(self) -> dict[str, bool]:
        """For each named argument of the pipeline's `__call__`, the truth value of its default.

        It is cached on disk, so that a finished study does not import diffusers.
        """

        def inspect_arguments() -> dict[str, bool]:
            """Import the pipeline's class, and return whether each named argument's default is truthy."""
            _, *parameters = inspect.signature(self._pipeline_class.__call__).parameters.values()
            return {
                parameter.name: bool(parameter.default)
                for parameter in parameters
                if parameter.kind is not parameter.VAR_KEYWORD
            }

        cache_key = compute_hash(self.class_name, get_installed_versions("diffusers"))
        return get_or_compute("pipelines", cache_key, inspect_arguments)

    @property
    def denoiser_config(self) -> dict[str, Any]:
        """The config of the U-Net or the transformer, which is empty if the pipeline has neither."""
        for component in ("unet", "transformer"):
            if component in self._components:
                return read_config(self._path / component / "config.json")
        return {}

    @property
    def guidance_offset(self) -> int:
        """The value to subtract from w to obtain the pipeline's guidance argument."""
        return 1 if self.class_name in _ZERO_BASED_PIPELINES else 0

    @property
    def pinned_source(self) -> str:
        """A source that resolves to the same files after later commits to the hub's model."""
        return pin_revision(self._source, self._path)

    @cached_property
    def weight_files(self) -> dict[str, WeightFiles]:
        """The files to load for each component that has weights. Those in a local directory are validated too.

        A component without a config raises an `InputError`.
        """
        weight_files = {}
        for component in self._components:
            file_names = self.repository.list_files(component)
            library = self._component_libraries.get(component)
            if not file_names or (library and "config.json" not in file_names):
                raise InputError(
                    f"{PRETRAINED_KEY}: {self._source} lists the component {component} in {_INDEX_FILE}, but "
                    f"{component}/ has no config. Download the pipeline again, or save it with save_pretrained."
                )
            if library:
                weight_files[component] = self.repository.select_weights(component, library)
                if self.repository.is_local:
                    self.repository.validate_weights(weight_files[component])
        return weight_files

    def get_unsupported_reason(self) -> str | None:
        """Return why w would not be the weight of classifier-free guidance on whole images, or None if it would be.

        The reason is a relative clause, which follows the pipeline's class name in an error message.
        """
        arguments = set(self.call_arguments)
        denoiser_config = self.denoiser_config
        if not arguments & {"guidance_scale", "true_cfg_scale"}:
            return "which accepts neither guidance_scale nor true_cfg_scale, so it has no guidance weight w"

        has_condition = bool(arguments & {"prompt", "class_labels"})
        if arguments & _UNSUPPORTED_TASK_ARGUMENTS or "generator" not in arguments or not has_condition:
            return "which is not a seeded text-to-image or class-to-image pipeline"

        if "prompt" not in arguments:
            class_count = denoiser_config.get("num_embeds_ada_norm")
            if class_count != DIT_CLASS_COUNT:
                return f"which always uses {DIT_CLASS_COUNT} as the null label, but its model has {class_count} classes"
            return None

        if denoiser_config.get("time_cond_proj_dim") is not None:
            return "whose U-Net has time_cond_proj_dim, so CFG is disabled and guidance_scale is a distilled embedding"
        if self.model_index.get("is_distilled") or not arguments & {"negative_prompt", "negative_prompt_embeds"}:
            return "which is distilled or accepts no negative prompt, so its guidance_scale may not be the CFG weight"
        return None

    def compute_digest(self) -> str:
        """Return an identifier of the files that are loaded: the hub's commit, or a digest of their contents."""
        loaded_paths = {}
        for files in self.weight_files.values():
            for path in files.paths:
                loaded_paths[path.relative_to(self._path).as_posix()] = path

        if not self.repository.is_local:
            commit = self._path.name
            if all(files.is_default_format for files in self.weight_files.values()):
                return commit
            # Without a network, the format is selected among the cached files, so the commit does not determine it.
            return compute_hash(commit, sorted(loaded_paths))

        hashed_paths = {}
        weight_patterns = [f"{component}/*.safetensors" for component in self._components]
        for pattern in [*self._metadata_patterns, *weight_patterns]:
            for path in self._path.glob(pattern):
                name = path.relative_to(self._path).as_posix()
                if not fnmatch(name, _WEIGHT_VARIANT_PATTERN):
                    hashed_paths[name] = path
        hashed_paths.update(loaded_paths)
        return compute_hash({name: compute_path_digest(path) for name, path in hashed_paths.items()})

    def load_pipeline(self, device: torch.device, dtypes: Mapping[str, str], offload: str | None) -> Any:
        """Download and load the pipeline.

        Args:
            device: The device to compute on.
            dtypes: The name of a torch dtype for each component in `weight_files`.
            offload: `model` or `sequential` to keep the components in CPU memory between uses on a GPU, or None.

        Returns:
            The `diffusers.DiffusionPipeline`.

        Raises:
            InputError: If a file cannot be downloaded or loaded, or the pipeline does not support `offload`.
        """
        self.repository.download_files(self._metadata_patterns)
        arguments: dict[str, Any] = {}
        if "add_watermarker" in inspect.signature(self._pipeline_class).parameters:
            arguments["add_watermarker"] = False  # The default depends on which packages are installed.

        with (
            wrap_load_errors(f"{PRETRAINED_KEY}: cannot load {self._source}"),
            warnings.catch_warnings(action="ignore"),
        ):
            # A pipeline's `from_pretrained` uses one weight format for all components, but their formats may differ.
            for component, library in self._component_libraries.items():
                files = self.repository.fetch_weights(component, library)
                dtype = getattr(torch, dtypes[component])
                arguments[component] = files.load_model(self._import_component_class(component), library, dtype)
            pipeline = self._pipeline_class.from_pretrained(str(self._path), **arguments)
        pipeline.set_progress_bar_config(disable=True)

        if offload is None or device.type == "cpu":
            return pipeline.to(device)
        with wrap_load_errors(f"model.offload: {self.class_name} cannot use offload={offload}"):
            getattr(pipeline, f"enable_{offload}_cpu_offload")(device=device)
        return pipeline

    @cached_property
    def _pipeline_class(self) -> Any:
        """The diffusers class named `class_name`. The first access imports diffusers."""
        return self._get_class(_import_diffusers(), self.class_name, "diffusers")

    @property
    def _metadata_patterns(self) -> tuple[str, ...]:
        """The glob patterns of model_index.json and of the components' files other than weights.

        They exclude the other files in the root, which often has a copy of the model.
        """
        patterns = [_INDEX_FILE]
        for component in self._components:
            patterns += [f"{component}/{pattern}" for pattern in (*METADATA_PATTERNS, "*.jinja")]
        return tuple(patterns)

    @cached_property
    def _component_libraries(self) -> dict[str, Library]:
        """The library that loads each component that has weights. It is cached on disk."""

        def find_libraries() -> dict[str, str]:
            """Import the components' classes, and return "transformers" or "diffusers" for each torch module."""
            transformers = import_extra("transformers", "hub")
            libraries = {}
            for component, (library, class_name) in self._components.items():
                if library == "transformers" and class_name.endswith(_PREPROCESSOR_SUFFIXES):
                    continue
                component_class = self._import_component_class(component)
                if issubclass(component_class, torch.nn.Module):
                    is_transformers = issubclass(component_class, transformers.PreTrainedModel)
                    libraries[component] = "transformers" if is_transformers else "diffusers"
            return libraries

        versions = [get_installed_versions(library) for library in _STANDARD_LIBRARIES]
        return get_or_compute("pipelines", compute_hash(self._components, versions), find_libraries)

    def _import_component_class(self, component: str) -> Any:
        """Import and return the class that model_index.json names for `component`, or raise an `InputError`."""
        diffusers = _import_diffusers()
        library, class_name = self._components[component]
        if library in _STANDARD_LIBRARIES:
            return self._get_class(import_extra(library, "hub"), class_name, library)
        # Any other library name is that of a module in `diffusers.pipelines`, such as `stable_diffusion`.
        return self._get_class(getattr(diffusers.pipelines, library), class_name, "diffusers")

    def _get_class(self, module: ModuleType, class_name: str, package: str) -> Any:
        """Return the class `class_name` of `module`, or raise an `InputError` that advises upgrading `package`."""
        message = f"{PRETRAINED_KEY}: cannot import the {class_name} of {self._source}"
        with wrap_load_errors(message, f". A newer {package} may have it."):
            return getattr(module, class_name)

    def _validate_no_custom_code(self) -> None:
        """Raise an `InputError` if loading the pipeline would import Python code from its repository."""
        # diffusers imports None.py if it is passed no custom pipeline, and prefers a component's file to its library.
        importable_files = ["None.py"]
        importable_files += [f"{component}/{library}.py" for component, (library, _) in self._components.items()]
        custom_files = [name for name in importable_files if (self._path / name).exists()]
        for library, _ in self._components.values():
            if library not in _STANDARD_LIBRARIES and not hasattr(_import_diffusers().pipelines, library):
                custom_files.append(f"{library}.py")

        if custom_files:
            raise InputError(
                f"{PRETRAINED_KEY}: {self._source} requires the custom code {custom_files[0]}, and cfg-core never runs "
                "a model's code. If you trust it, load the pipeline in a factory, and name that in model.sampler."
            )
