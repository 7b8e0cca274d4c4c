"""Loading of a model from a checkpoint or from a study's verdict, and sampling with the verdict's configuration."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.inference_spec import InferenceSpec, build_weight_columns
from cfg_core.analysis.students import find_student
from cfg_core.analysis.study_results import StudyResults
from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError, WorkError
from cfg_core.flow.batch_runner import is_built_in_network, iter_sequential_batches
from cfg_core.flow.conditions import resolve_weights
from cfg_core.flow.custom_guidance import CustomGuidance
from cfg_core.flow.sampling import Sampler, SamplingRequest, to_label_tensor
from cfg_core.flow.students import DistilledGuidance, build_student_sampler
from cfg_core.models.checkpoints import load_checkpoint, load_stored_checkpoint
from cfg_core.models.conditions import find_class_index
from cfg_core.models.external.base import ExternalSampler, derive_sample_seeds, load_verified_model
from cfg_core.models.neural_flow import NeuralFlow
from cfg_core.models.students import restore_student
from cfg_core.reporting.console import print_message
from cfg_core.storage.store import Record, Store
from cfg_core.training.worker import enable_bf16
from cfg_core.utils.devices import resolve_device
from cfg_core.utils.formatting import format_config_value
from cfg_core.utils.matmul import use_fast_matmul
from cfg_core.utils.paths import is_remote

DEFAULT_SAMPLER = {"guidance": "cfg", "solver": "midpoint", "steps": 25}


@dataclass
class InferencePipeline:
    """A loaded model with the sampler config, guidance weight and auxiliary networks with which it is sampled.

    Attributes:
        model: A flow model or, if `external_sampler` is set, the function that generates complete samples.
        data: The description of the model's data, including its class names.
        device: The device on which the model is loaded.
        sampler: The fields of a `Sampler` or, if `external_sampler` is set, the keyword options of `model`.
        w: The guidance weight.
        weak: The weak model of autoguidance, or None.
        classifier: The classifier of classifier guidance, or None.
        external_sampler: The description of a model that runs its own sampling loop, or None for a flow model.
        prompts: The prompt for each label of an external sampler, as `bind_prompts` sets them.
        model_labels: The label that an external model uses for each class of `data`. It is empty for other models.
        noise: The initial noise of each sample, (N, *model.shape), or None for seeded noise.
        fixed_weights: For a student, the weights of the conditions after the first, which it was trained at.
        batch_size: The study's `sample.batch_size`, or None for the model's default.
    """

    model: Any
    data: DataInfo
    device: torch.device
    sampler: Record
    w: float = 1.0
    weak: Any = None
    classifier: Any = None
    external_sampler: ExternalSampler | None = None
    prompts: Sequence[str] = ()
    model_labels: Sequence[int] = ()
    noise: Tensor | None = None
    fixed_weights: Mapping[str, float] = field(default_factory=dict)
    batch_size: int | None = None

    @classmethod
    def from_spec(cls, store: Store, spec: InferenceSpec, device: torch.device | str, trust_code: bool) -> Self:
        """Load the checkpoints that `spec` names.

        Args:
            store: The directory that contains the checkpoints.
            spec: The checkpoints, sampler config and guidance weight.
            device: The device on which to load the networks.
            trust_code: Whether to run stored user code that no study on this machine has used.

        Returns:
            The pipeline. An external model has no checkpoint, so its `model` and `data` are None.

        Raises:
            InputError: If a checkpoint cannot be loaded, or a network or guidance rule needs untrusted code.
        """
        networks: dict[str, Any] = {
            role: load_stored_checkpoint(store, name, device, trust_code) for role, name in spec.networks.items()
        }

        sampler = spec.sampler | {"steps": spec.steps or DEFAULT_SAMPLER["steps"]}
        if spec.rule:
            spec.rule.require_trust(str(store), trust_code)
            guidance: Any = sampler["guidance"]
            guidance_config = {"name": guidance} if isinstance(guidance, str) else guidance
            sampler["guidance"] = CustomGuidance.from_config(guidance_config, spec.rule)

        model: Any = networks.get("model")
        return cls(
            model=model,
            data=model and model.data,
            device=torch.device(device),
            sampler=sampler,
            w=spec.w,
            weak=networks.get("weak"),
            classifier=networks.get("guide"),
        )

    @classmethod
    def from_verdict(
        cls, analysis: Analysis, device: torch.device | str, trust_code: bool, steps: int | None = None
    ) -> Self:
        """Load the best variant of a study or, with `steps`, its distilled student of that many steps, at its own w.

        A note is printed if the verdict does not recommend that setting or student.

        Args:
            analysis: The analysis of exactly one study.
            device: The device on which to load the networks.
            trust_code: Whether to run stored user code that no study on this machine has used.
            steps: The solver steps of the student to load, or None for the teacher.

        Raises:
            InputError: If the study has no verdict, no model or no such student, or the model needs untrusted code.
        """
        if steps is None:
            return cls._from_best_variant(analysis, device, trust_code)

        student = find_student(analysis, steps)
        if not student.is_non_inferior:
            print_message(f"The {steps}-step student is not shown to be as good as its teacher: {student.outcome}.")
        teacher = cls._from_best_variant(analysis, device, trust_code)
        guidance = DistilledGuidance.from_mapping(student.entry.curve.sampler["guidance"])
        model = restore_student(student.results.store, student.checkpoint, teacher.model, guidance.weight_range)
        sampler = dict(build_student_sampler(steps, guidance.weight_range))
        return cls(
            model=model,
            data=teacher.data,
            device=teacher.device,
            sampler=sampler,
            w=float(student.repeats.w.iloc[0]),
            model_labels=teacher.model_labels,
            fixed_weights=teacher.sampler.get("later_weights", {}),
            batch_size=teacher.batch_size,
        )

    @classmethod
    def _from_best_variant(cls, analysis: Analysis, device: torch.device | str, trust_code: bool) -> Self:
        """Load the best variant of a study. The arguments and errors are those of `from_verdict`."""
        (study,) = analysis.studies.values()
        verdict = analysis.verdict
        if verdict is None:
            raise InputError(f"{study.store} has no verdict yet. Finish the study, or pass the path of a checkpoint.")
        if verdict.invalid_reason or not verdict.best_recommendation.is_feasible:
            print_message(f"{verdict.summary} This is the model of {verdict.best.variant_name}.")

        spec = InferenceSpec.from_analysis(analysis)
        pipeline = cls.from_spec(study.store, spec, device, trust_code)
        pipeline.batch_size = study.manifest.study.sample.batch_size
        if not study.external_models:
            return pipeline

        external_model = study.external_models[spec.place]
        if not external_model.can_generate:
            raise InputError(f"{study.store} is a study of sample files (model.samples), so it has no model to load.")
        for code in external_model.user_code:
            code.require_trust(str(study.store), trust_code)
        pipeline.model = load_verified_model(external_model, pipeline.device)
        pipeline.data = study.manifest.data.model_copy(update={"classes": external_model.class_names})
        if external_model.uses_study_sampler:
            return replace(pipeline, model_labels=external_model.model_labels)

        assert isinstance(external_model, ExternalSampler)
        model_labels = () if external_model.takes_prompts else external_model.model_labels
        return replace(pipeline, sampler=spec.sampler, external_sampler=external_model, model_labels=model_labels)

    @property
    def takes_prompts(self) -> bool:
        """Whether the model is conditioned on text prompts."""
        return self.external_sampler.takes_prompts if self.external_sampler else bool(self.data.text_encoder)

    @property
    def takes_vectors(self) -> bool:
        """Whether the model is conditioned on vectors."""
        return bool(self.data.condition_names)

    def get_label(self, class_name: str) -> int:
        """Return the index of the class `class_name`, as `find_class_index` does."""
        return find_class_index(self.data.classes, class_name)

    @property
    def condition_order(self) -> tuple[str, ...]:
        """The names of `data.conditions`, which are empty for a single class, prompt or vector."""
        return tuple(condition.name for condition in self.data.conditions)

    @property
    def weight_columns(self) -> dict[str, float]:
        """The guidance weight of each condition in order, by its column: `w`, and then `w.NAME`."""
        later_weights = self.fixed_weights or self.sampler.get("later_weights", {})
        return build_weight_columns(self.w, {name: later_weights.get(name, 1.0) for name in self.condition_order[1:]})

    def enable_bf16(self) -> None:
        """Make the flows compute in bfloat16 in place where a study's cells do, which an adaptive solver rules out."""
        if self.external_sampler or Sampler.from_mapping(self.sampler).solver.adaptive:
            return
        for flow in (self.model, self.weak):
            _enable_bf16_if_trained(flow)

    def replace_weights(self, w: Any) -> Self:
        """Return a copy with the weights `w`, in a form that `resolve_weights` accepts. None keeps them."""
        if w is None:
            return self
        first_weight, later_weights = resolve_weights(w, self.condition_order, list(self.weight_columns.values()))
        if self.fixed_weights:
            if later_weights != self.fixed_weights:
                raise InputError(
                    f"w={format_config_value(w)} is invalid, since this student was trained only at "
                    f"{format_config_value(self.fixed_weights)}. Set only the weight of {self.condition_order[0]}."
                )
            return replace(self, w=first_weight)
        sampler = self.sampler | {"later_weights": later_weights} if later_weights else self.sampler
        return replace(self, w=first_weight, sampler=sampler)

    def bind_named_conditions(self, values: Any) -> Self:
        """Return a copy in which label i denotes row i of `values`, a mapping of `data.conditions`."""
        return replace(
            self, model=self.model.bind_conditions(values), weak=self.weak and self.weak.bind_conditions(values)
        )

    def bind_prompts(self, prompts: list[str]) -> Self:
        """Return a copy of this pipeline in which label i denotes `prompts[i]`."""
        if self.external_sampler:
            return replace(self, prompts=prompts)
        return replace(self, model=self.model.prompted(prompts), weak=self.weak and self.weak.prompted(prompts))

    def bind_conditions(self, vectors: Any) -> Self:
        """Return a copy of this pipeline in which label i denotes row i of the vector conditions `vectors`, (N, K)."""
        return replace(self, model=self.model.conditioned(vectors), weak=self.weak and self.weak.conditioned(vectors))

    def sample(self, conditions: Any, w: Any = None, seed: int = 0, noise: Any = None) -> Tensor:
        """Generate one sample for each condition.

        Args:
            conditions: N class names, class indices or prompts; vector conditions, (N, K); or a mapping of
                `data.conditions` for `parse_conditions`.
            w: The guidance weights, as `replace_weights` takes them.
            seed: The seed of the noise.
            noise: The initial noise to use instead of the seeded noise: a tensor or array, (N, *model.shape).

        Returns:
            The decoded samples on the CPU: uint8 images, (N, C, H, W), or floats in the data's units, (N, *shape).

        Raises:
            InputError: If `conditions` is empty or invalid, or `noise` is invalid.
            WorkError: If the samples contain NaN or infinity.
        """
        pipeline = replace(self.replace_weights(w), noise=self._to_noise_tensor(noise))
        if self.condition_order:
            pipeline = pipeline.bind_named_conditions(conditions)
            return pipeline._collect_samples(torch.arange(pipeline.model.null_label), seed)
        if self.takes_vectors:
            vectors = self.data.validate_conditions(conditions)
            pipeline = pipeline.bind_conditions(vectors)
            conditions = range(len(vectors))

        names = [str(condition) for condition in np.atleast_1d(conditions).tolist()]
        if not names:
            raise InputError("labels is empty. Give at least one label, prompt or condition.")
        if self.takes_prompts:
            pipeline = pipeline.bind_prompts(names)

        if self.takes_prompts or self.takes_vectors:
            labels = torch.arange(len(names))
        else:
            label_by_name = {name: self.get_label(name) for name in dict.fromkeys(names)}
            labels = torch.tensor([label_by_name[name] for name in names])
        return pipeline._collect_samples(labels, seed)

    def _collect_samples(self, labels: Tensor, seed: int) -> Tensor:
        """Return one decoded sample for each of `labels`, (N,), in the layout of the data's source."""
        return self.data.to_source_layout(torch.cat(list(self.iter_batches(labels, seed))))

    def _to_noise_tensor(self, noise: Any) -> Tensor | None:
        """Convert `noise` to float32, unless it is None. Raise an `InputError` if the model cannot start from it."""
        if noise is None:
            return None
        if self.external_sampler:
            raise InputError("noise is not supported, since this model has its own sampler. Pass seed instead.")
        if not isinstance(noise, Tensor | np.ndarray):
            raise InputError(f"noise is a {type(noise).__name__}. Pass a tensor or a NumPy array.")
        return torch.as_tensor(noise, dtype=torch.float32)

    def iter_batches(self, labels: Tensor, seed: int, negative: Tensor | None = None) -> Iterator[Tensor]:
        """Generate one sample for each label, in batches.

        Args:
            labels: Indices of classes, or of the bound prompts or vector conditions, (N,).
            seed: The seed of the noise.
            negative: Labels that replace the null label in the unconditional branch, (N,), or None.

        Yields:
            Consecutive batches of decoded samples on the CPU, (B, *shape).

        Raises:
            InputError: If the sampler config is invalid, or an external sampler does not support `w` or `negative`.
            WorkError: If the samples contain NaN or infinity.
        """
        if self.external_sampler is None:
            yield from self._iter_flow_batches(labels, seed, negative)
        elif negative is None:
            yield from self._iter_external_batches(self.external_sampler, labels.tolist(), seed)
        else:
            raise InputError(
                "--negative is not supported, since this model has its own sampler. "
                "Set the negative prompt in the study's sample.options."
            )

    def _iter_flow_batches(self, labels: Tensor, seed: int, negative: Tensor | None) -> Iterator[Tensor]:
        """Sample a flow model for `labels`, (N,), and return an iterator of decoded CPU batches, (B, *shape).

        `negative`, (N,), replaces the null label in the unconditional branch. Non-finite samples raise `WorkError`.
        """
        request = SamplingRequest(
            model=self.model,
            labels=to_label_tensor(self.model, labels),
            w=self.w,
            seed=seed,
            noise=self.noise,
            negative=negative,
            weak=self.weak,
            classifier=self.classifier,
        )

        def decode_samples(samples: Tensor) -> Tensor:
            _validate_finite(samples)
            with use_fast_matmul(self.device):
                return self.model.decode(samples).cpu()

        return Sampler.from_mapping(self.sampler).iter_samples(request, self.batch_size, decode_samples)

    def _iter_external_batches(self, sampler: ExternalSampler, labels: list[int], seed: int) -> Iterator[Tensor]:
        """Call the external sampler for `labels`, and return an iterator of CPU batches, (B, *shape).

        Each label indexes `prompts` or, if there are none, `model_labels`. Each sample's seed derives from `seed` and
        its index. `InputError` is raised if `sampler` does not support `w`, and `WorkError` for non-finite samples.
        """
        rejection_reason = sampler.get_rejection_reason(self.w, self.sampler)
        if rejection_reason:
            raise InputError(f"w={format_config_value(self.w)} cannot be sampled: {rejection_reason}")
        condition_by_label: Sequence[Any] = self.prompts or self.model_labels

        @torch.no_grad()
        def sample_batch(start: int, batch_size: int) -> Tensor:
            """Return up to `batch_size` samples, for the labels from index `start`."""
            indices = range(len(labels))[start : start + batch_size]
            conditions = [condition_by_label[labels[index]] for index in indices]
            samples = self.model(conditions, derive_sample_seeds(seed, indices), self.w, **self.sampler).values
            _validate_finite(samples)
            return samples

        batches = iter_sequential_batches(sample_batch, len(labels), self.batch_size or sampler.batch_rows, self.device)
        return map(Tensor.cpu, batches)


def _validate_finite(samples: Tensor) -> None:
    """Raise `WorkError` if `samples` contains NaN or infinity."""
    if not samples.isfinite().all():
        raise WorkError("the samples diverged to NaN or infinity. Use a smaller w or more solver steps.")


def _enable_bf16_if_trained(flow: Any) -> None:
    """Apply `enable_bf16` to `flow` if cfg-core trained it. An external model keeps its own dtype."""
    if isinstance(flow, NeuralFlow):
        enable_bf16(flow, flow.device, is_built_in_network(flow.net))


def is_study_directory(source: str) -> bool:
    """Return True if `source` should be opened as an output directory, and not as a checkpoint.

    That is any existing local directory, and any URI that does not contain ".safetensors". No content is checked.
    """
    if is_remote(source):
        return ".safetensors" not in source
    return Path(Store(source).location).is_dir()


def load(
    source: str | os.PathLike[str], device: torch.device | str = "cpu", *, bf16: bool = False, trust_code: bool = False
) -> Any:
    """Load the model in a checkpoint, or that of the best setting in a study's verdict.

    If the verdict does not recommend that setting, it is still loaded, and a note is printed.

    Args:
        source: The path or URI of a checkpoint or of a study's output directory.
        device: The device on which to load the model.
        bf16: Whether its network computes in bfloat16 where a study's cells do. That is faster, but does not suit an
            adaptive solver, training or export.
        trust_code: Whether to run user code that came from another machine. The checkpoint of a custom network
            contains that network's source. By default it runs only if a study on this machine has used that source.

    Returns:
        A `torch.nn.Module` to pass to `cfg_core.sample`. `model(x, t, y)` returns the velocity, (N, *shape),
        for states x, (N, *shape), times t, (N,), and labels y, (N,). `model.decode(x)` converts the solver's end
        points to samples.

    Raises:
        InputError: If `source` or `device` is invalid, the study has no verdict, or the model needs untrusted code. It
            is also raised for a pipeline or a custom sampler, which only `Results.sample` supports.
    """
    load_model = _load_best_model if is_study_directory(str(source)) else load_checkpoint
    model = load_model(str(source), resolve_device(device), trust_code)
    if bf16:
        _enable_bf16_if_trained(model)
    return model


def _load_best_model(source: str, device: torch.device, trust_code: bool) -> Any:
    """Load the model of the best variant in the output directory `source`, as `load` does."""
    analysis = Analysis.from_studies([StudyResults.from_store(Store(source))])
    pipeline = InferencePipeline.from_verdict(analysis, device, trust_code)
    if pipeline.external_sampler:
        raise InputError(
            f"the model of {source} has its own sampler, so it cannot be loaded as a module. "
            "Use cfg_core.open(directory).sample(labels)."
        )
    return pipeline.model
