"""The registries of the components that a config can name, such as solvers, guidance methods and metrics.

To add a component, define it in its package and add one entry here. Entries are import paths, so that `--help` can list
the names without importing torch. The names are documented and stored, so they must not change.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from cfg_core.errors import InputError, shorten_text


class Registry(Collection[str]):
    """A collection of component names. Indexing it with a name imports and returns that component.

    Args:
        kind: The type of component, for errors, such as "solver".
        import_paths: For each name, "module:attribute", where the module is relative to `cfg_core`.
    """

    def __init__(self, kind: str, import_paths: dict[str, str]) -> None:
        self._kind = kind
        self._import_paths = import_paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._import_paths)

    def __len__(self) -> int:
        return len(self._import_paths)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._import_paths

    def __str__(self) -> str:
        """Return the registered names, separated by commas."""
        return ", ".join(self)

    def __getitem__(self, name: Any) -> Any:
        """Import and return the component `name`, or raise an InputError if it is not registered."""
        if name not in self:
            raise InputError(f"unknown {self._kind} {shorten_text(repr(name), 100)}; choose from {self}")
        return resolve_name(f"cfg_core.{self._import_paths[name]}")

    def build(self, config: Any) -> Any:
        """Return the validated `ComponentConfig` that `config` describes.

        Args:
            config: A name, a mapping with "name" and options, or a `ComponentConfig`, which is returned unchanged.

        Raises:
            InputError: If the name is missing or unknown, or an option is invalid.
        """
        # A deferred import keeps pydantic out of `--help`.
        from cfg_core.utils.base_config import ComponentConfig

        if isinstance(config, ComponentConfig):
            return config
        values = config if isinstance(config, Mapping) else {"name": config}
        if "name" not in values:
            raise InputError(f"a {self._kind} with options needs a 'name'. Set name to one of {self}.")
        return self[values["name"]].from_mapping(values)


PRESETS = sorted(path.stem for path in Path(__file__).with_name("config").glob("presets/*.yaml"))
SCHEDULES = Registry(
    "schedule",
    {
        "linear": "flow.schedules:Linear",
        "cosine": "flow.schedules:Cosine",
        "polynomial": "flow.schedules:Polynomial",
        "linear_vp": "flow.schedules:LinearVP",
    },
)
GUIDANCE = Registry(
    "guidance method",
    {
        "vanilla": "flow.guidance:VanillaGuidance",
        "cfg": "flow.guidance:ClassifierFreeGuidance",
        "classifier": "flow.guidance:ClassifierGuidance",
        "autoguidance": "flow.guidance:Autoguidance",
        "cfg_zero_star": "flow.guidance:CFGZeroStar",
        "apg": "flow.guidance:AdaptiveProjectedGuidance",
        "cfg_pp": "flow.cfg_plus_plus:CFGPlusPlus",
    },
)
SOLVERS = Registry(
    "solver",
    {
        "euler": "flow.solvers:Euler",
        "midpoint": "flow.solvers:Midpoint",
        "heun": "flow.solvers:Heun",
        "rk4": "flow.solvers:RK4",
        "ab2": "flow.solvers:AdamsBashforth",
        "dopri5": "flow.solvers:DormandPrince",
        "ddim": "flow.solvers:DDIM",
        "sde": "flow.solvers:SDESolver",
    },
)
NETS = Registry(
    "network",
    {
        "mlp": "models.networks.mlp:MLP",
        "unet": "models.networks.unet:UNet",
        "dit": "models.networks.transformer:Transformer",
        "series": "models.networks.series:SeriesNet",
    },
)
FEATURES = Registry(
    "feature space",
    {
        "classifier": "evaluation.features:EvaluatorFeatures",
        "raw": "evaluation.features:RawFeatures",
        "standardised": "evaluation.features:StandardisedFeatures",
        "inception": "evaluation.features:InceptionFeatures",
        "dinov2": "evaluation.features:DinoFeatures",
    },
)
# The order of the entries determines the column order of results.csv.
METRICS = Registry(
    "metric",
    {
        "fid": "evaluation.metrics.frechet:Fid",
        "accuracy": "evaluation.metrics.condition:Accuracy",
        "alignment": "evaluation.metrics.condition:PromptAlignment",
        "condition_error": "evaluation.metrics.condition:ConditionError",
        "reconstruction_error": "evaluation.metrics.condition:ReconstructionError",
        "kid": "evaluation.metrics.pairwise:Kid",
        "precision": "evaluation.metrics.pairwise:Precision",
        "recall": "evaluation.metrics.pairwise:Recall",
        "density": "evaluation.metrics.pairwise:Density",
        "coverage": "evaluation.metrics.pairwise:Coverage",
        "inception_score": "evaluation.metrics.condition:InceptionScore",
        "fid_infinity": "evaluation.metrics.frechet:FidInfinity",
        "fid_at_floor_count": "evaluation.metrics.frechet:FidAtFloorCount",
        "train_distance": "evaluation.metrics.cell:TrainDistance",
        "copied": "evaluation.metrics.cell:CopiedFraction",
        "blocked": "evaluation.metrics.cell:BlockedFraction",
        "passes": "evaluation.metrics.cell:ForwardPassCount",
    },
)
DATASETS = Registry(
    "data set",
    {
        "digits": "data.sources.builtin:Digits",
        "mnist": "data.sources.builtin:MNIST",
        "fashion-mnist": "data.sources.builtin:FASHION_MNIST",
        "cifar10": "data.sources.builtin:CIFAR10",
        "cifar100": "data.sources.builtin:CIFAR100",
    },
)
# The names are stored in manifests. If several kinds match a source, the last one is used.
MODEL_KINDS = Registry(
    "kind of model",
    {
        "flow": "models.external.pretrained:PretrainedFlow",
        "conditioned": "models.external.conditioned:ConditionedCallable",
        "pipeline": "models.external.pipeline:DiffusersPipeline",
        "checkpoint": "models.external.native:NativeCheckpoint",
        "sampler": "models.external.sampler:UserSampler",
        "files": "models.external.sample_files:SampleFiles",
    },
)
