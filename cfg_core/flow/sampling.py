"""Sampling from a flow: `Sampler` combines a guidance method, a solver and a time grid, and `sample` is its API."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.batch_runner import is_stateless_network, iter_concurrent_batches, iter_sequential_batches
from cfg_core.flow.branches import Branches
from cfg_core.flow.callable_flow import CallableFlow, VelocityFunction
from cfg_core.flow.chained_guidance import ChainedGuidance
from cfg_core.flow.conditions import BoundFunction, bind_conditions, convert_to_tensors, resolve_weights
from cfg_core.flow.custom_guidance import CustomGuidance, GuidanceFunction
from cfg_core.flow.determinism import validate_flow_determinism
from cfg_core.flow.guidance import ClassifierFreeGuidance, Guidance, GuidanceWeight, VanillaGuidance
from cfg_core.flow.model import Branch, Flow, NoiseAwareClassifier, get_untrained_branch_reason
from cfg_core.flow.noise import sample_noise
from cfg_core.flow.schedules import AnySchedule, Schedule, reshape_per_sample
from cfg_core.flow.solvers import AnySolver, Solver, SolverContext
from cfg_core.registry import GUIDANCE, SCHEDULES
from cfg_core.user_code import is_code_reference
from cfg_core.utils.base_config import BaseConfig, Number
from cfg_core.utils.formatting import format_short_repr
from cfg_core.utils.progress import show_progress


def build_guidance(config: Any) -> Guidance:
    """Build a guidance method.

    Args:
        config: A registered name, a reference to user code such as "rules.py:my_rule", a function, a mapping with
            one of those as `name` and further options, or a `Guidance`, which is returned unchanged.

    Raises:
        InputError: If the name is unknown or an option is invalid.
    """
    values = config if isinstance(config, Mapping) else {"name": config}
    name = values.get("name")
    if callable(name) or (isinstance(name, str) and is_code_reference(name)):
        return CustomGuidance.from_config(values)
    return GUIDANCE.build(config)


# The type of a pydantic field that accepts whatever `build_guidance` does.
AnyGuidance = Annotated[SerializeAsAny[Guidance], BeforeValidator(build_guidance)]


@dataclass(frozen=True)
class SamplingRequest:
    """The samples to draw, and the networks to draw them from.

    Attributes:
        model: The main model.
        labels: The class index of each sample, (N,).
        w: The guidance weight.
        seed: The seed of the initial noise and of a stochastic solver's noise.
        noise: Initial noise to use instead of the seeded noise, (N, *shape), or None.
        negative: Labels that replace the null label in the unconditional branch, (N,), or None.
        weak: The weak model of autoguidance, or None.
        classifier: The classifier of classifier guidance, or None.
    """

    model: Flow
    labels: Tensor
    w: float
    seed: int = 0
    noise: Tensor | None = None
    negative: Tensor | None = None
    weak: Flow | None = None
    classifier: NoiseAwareClassifier | None = None


class SampleBatch(NamedTuple):
    """One batch of generated samples.

    Attributes:
        samples: The solver's end points, (N, *shape).
        forward_pass_count: The number of network forward passes per sample.
    """

    samples: Tensor
    forward_pass_count: int


class Sampler(BaseConfig):
    """A guidance method, a solver and a time grid, which together map noise to samples.

    Attributes:
        guidance: The guidance method.
        solver: The ODE or SDE solver.
        steps: The number of solver steps. An adaptive solver ignores it.
        grid: The schedule to integrate on, or None for the model's schedule.
        shift: A factor on the noise level β/α of every step, as in SD3 and FLUX.
        later_weights: The guidance weight of each condition after the first, by name and in the model's order.
    """

    guidance: AnyGuidance
    solver: AnySolver
    steps: PositiveInt
    grid: AnySchedule | None = None
    shift: Annotated[Number, Field(gt=0)] = 1.0
    later_weights: dict[str, Number] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_later_weights(self) -> Self:
        """Raise `ValueError` if there are several conditions, and the guidance method has no weight for each."""
        if self.later_weights and type(self.guidance) not in (ClassifierFreeGuidance, VanillaGuidance):
            raise ValueError(
                f"guidance={self.guidance} is defined for one condition, but the model has "
                f"{1 + len(self.later_weights)}. Use cfg or vanilla."
            )
        for name, weight in self.later_weights.items():
            if weight != 1 and not self.guidance.has_weight:
                raise ValueError(f"w.{name}={weight:g} is invalid, because vanilla guidance has no weight. Use cfg.")
        return self

    @model_validator(mode="after")
    def _validate_compatibility(self) -> Self:
        """Raise `ValueError` if the guidance method cannot be used with the solver or with `steps`.

        An adaptive solver cannot apply an option that acts once per step, and at least one step must have a nonzero
        velocity.
        """
        option = self.guidance.per_step_option
        if self.solver.adaptive and option:
            raise ValueError(
                f"{self.guidance.name}'s {option} acts once per step, but the solver {self.solver.name} is adaptive. "
                f"Set {option}: 0 or use a fixed-step solver."
            )
        if self.guidance.count_zero_velocity_steps(self.steps) >= self.steps:
            raise ValueError(
                f"steps={self.steps} is too small: {self.guidance} has zero velocity in all {self.steps} step(s). "
                "Increase steps."
            )
        return self

    @property
    def effective_guidance(self) -> Guidance:
        """The method that sampling applies: `guidance`, extended to the conditions in `later_weights`."""
        if not self.later_weights or not self.guidance.has_weight:
            return self.guidance
        return ChainedGuidance(**dict(self.guidance), later_weights=tuple(self.later_weights.values()))

    def get_untrained_later_reason(self, w: float, later_p: Mapping[str, float]) -> str | None:
        """Return a message if a later condition's dropout probability leaves a required branch untrained, or None."""
        guidance = self.effective_guidance
        condition_count = 1 + len(self.later_weights)
        prefix_lengths = guidance.get_prefix_lengths(w) if isinstance(guidance, ChainedGuidance) else {condition_count}
        for index, name in enumerate(self.later_weights, 1):
            if later_p.get(name) == 0 and min(prefix_lengths) <= index:
                return f"p.{name} = 0 never trains a branch without {name}"
            if later_p.get(name) == 1 and max(prefix_lengths) > index:
                return f"p.{name} = 1 never trains a branch with {name}"
        return None

    def iter_batches(
        self, request: SamplingRequest, batch_size: int | None = None, start_index: int = 0
    ) -> Iterator[SampleBatch]:
        """Yield the samples of `request` in order, one batch at a time.

        Args:
            request: The samples to draw.
            batch_size: The maximum number of samples in a batch, or None for the model's default.
            start_index: The index of the first sample to draw.

        Raises:
            InputError: If the guidance method cannot be used with the weight, labels or networks of `request`.
        """
        self._validate_request(request)
        batch_size = batch_size or request.model.batch_rows
        sample_count = len(request.labels)
        for start in range(start_index, sample_count, batch_size):
            yield self._integrate_batch(request, range(start, min(start + batch_size, sample_count)))

    def iter_samples(
        self,
        request: SamplingRequest,
        batch_size: int | None = None,
        postprocess: Callable[[Tensor], Tensor] = lambda samples: samples,
    ) -> Iterator[Tensor]:
        """Yield the batches of `iter_batches` outside a study, with a study's runtime settings and a progress stage.

        Args:
            request: The samples to draw.
            batch_size: The maximum number of samples in a batch, or None for the model's default.
            postprocess: Converts the solver's end points, (B, *shape). It is called in the caller's thread.

        Raises:
            InputError: If the guidance method cannot be used with the weight, labels or networks of `request`.
        """
        self._validate_request(request)
        sample_count = len(request.labels)
        batch_size = batch_size or request.model.batch_rows

        def sample_batch(start: int, size: int) -> Tensor:
            return self._integrate_batch(request, range(start, min(start + size, sample_count))).samples

        if self._can_run_in_threads(request):
            return map(postprocess, iter_concurrent_batches(sample_batch, sample_count, batch_size))
        return iter_sequential_batches(
            lambda start, size: postprocess(sample_batch(start, size)), sample_count, batch_size, request.model.device
        )

    def _can_run_in_threads(self, request: SamplingRequest) -> bool:
        """Return True if `request` runs on the CPU without user code, mutable state or thread-local autocast."""
        if request.model.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
            return False
        networks = [flow.get_network() for flow in (request.model, request.weak) if flow is not None]
        if request.classifier is not None:
            networks.append(request.classifier)
        return all(map(is_stateless_network, networks)) and not isinstance(self.guidance, CustomGuidance)

    def sample_at_weights(self, request: SamplingRequest, indices: range, weights: Sequence[float]) -> SampleBatch:
        """Draw the same samples at several guidance weights, in a single batch.

        Args:
            request: The samples to draw. Its `w` is used only for validation.
            indices: The consecutive indices of the samples in `request`.
            weights: The guidance weights. `Guidance.can_batch_weight` must be True for each of them.

        Returns:
            A batch of len(weights) * len(indices) samples, grouped by weight.

        Raises:
            InputError: If the guidance method cannot be used with the weight, labels or networks of `request`.
        """
        self._validate_request(request)
        return self._integrate_batch(request, indices, weights)

    def integrate(
        self, branches: Branches, x: Tensor, weights: Sequence[GuidanceWeight], draw_noise: Callable[[int], Tensor]
    ) -> Tensor:
        """Integrate the guided field of one batch, without validating the arguments.

        Args:
            branches: The networks and labels of the batch, on the schedule to integrate.
            x: The initial noise, (N, *shape).
            weights: The first condition's guidance weight, followed by a value for each of `later_weights`.
            draw_noise: Maps a step index to the noise of a stochastic solver, (N, *shape).

        Returns:
            The solver's end points, (N, *shape).
        """
        w, *later_weights = weights
        guidance = self.effective_guidance
        if isinstance(guidance, ChainedGuidance):
            guidance = guidance.model_copy(update={"later_weights": tuple(later_weights)})

        schedule = branches.schedule
        context = SolverContext(
            schedule=schedule,
            has_singular_end=schedule.max_time < 1 or branches.model.has_singular_end or guidance.has_singular_end,
            draw_noise=draw_noise,
        )
        return self.solver.integrate(x, guidance.iter_steps(branches, w, self._compute_step_times(schedule)), context)

    def get_guided_step_mask(self, schedule: Schedule) -> list[bool]:
        """Return, for each step of a fixed-step solver on `schedule`, whether it lies in the guidance interval."""
        times = self._compute_step_times(schedule)
        return [self.guidance.is_step_guided(schedule, start, end) for start, end in pairwise(times)]

    def validate_guidance(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` if the guidance method cannot be used with the solver, or with samples of `shape`.

        This loads a custom function, which is why constructing a `Sampler` does not call it.
        """
        guidance = self.guidance
        if self.solver.adaptive and guidance.uses_step_times:
            raise InputError(
                f"sample.guidance: {guidance} needs the time of the next step, but sample.solver={self.solver.name} "
                "is adaptive. Use a fixed-step solver."
            )
        if guidance.channels is not None and guidance.channels > shape[0]:
            raise InputError(
                f"sample.guidance: {guidance} has channels={guidance.channels}, but the model's samples have shape "
                f"{shape}. Set channels to at most {shape[0]}."
            )

    def _validate_request(self, request: SamplingRequest) -> None:
        """Raise `InputError` unless the guidance method can sample `request`.

        It rejects noise of another shape, a non-finite w, w ≠ 1 for a method without a weight, negative labels that
        have no effect, a missing weak model or classifier, the null label with classifier guidance, and a branch that
        the model never trained.
        """
        model = request.model
        w = request.w
        noise_shape = (len(request.labels), *model.shape)
        if request.noise is not None and request.noise.shape != noise_shape:
            raise InputError(f"noise has shape {tuple(request.noise.shape)}. It must have shape {noise_shape}.")
        if not math.isfinite(w):
            raise InputError(f"w={w} is invalid. Set w to a finite number.")
        self.guidance.validate_weight(w)
        if w != 1 and not self.guidance.has_weight:
            raise InputError(
                f"w={w:g} is invalid, because {self.guidance.name} guidance has no weight. Set w=1, or use cfg."
            )

        self.validate_guidance(model.shape)

        if self.later_weights and tuple(self.later_weights) != model.condition_order[1:]:
            raise InputError(
                f"later_weights has the conditions {', '.join(self.later_weights)}. "
                f"Give those of the model after the first, in order: {list(model.condition_order[1:])}."
            )
        if self.later_weights and request.negative is not None:
            raise InputError("A negative condition is defined only for a model of one condition. Remove it.")

        branches = self.effective_guidance.get_required_branches(w)
        if request.negative is not None:
            if Branch.UNCONDITIONAL not in branches:
                raise InputError(
                    f"A negative condition has no effect with {self.guidance} at w={w:g}, which does not evaluate the "
                    "unconditional branch. Remove the negative condition, or change w or the guidance method."
                )
            branches = (branches - {Branch.UNCONDITIONAL}) | {Branch.CONDITIONAL}

        if Branch.WEAK in branches and request.weak is None:
            raise InputError(
                f"{self.guidance} at w={w:g} needs a weak model. Provide one as `weak`, or use another guidance method."
            )
        if Branch.CLASSIFIER in branches and request.classifier is None:
            raise InputError(
                f"{self.guidance} guidance needs a noise-aware classifier. Provide one as `classifier`, or use another "
                "guidance method."
            )

        if (request.labels == model.null_label).any():
            if Branch.CLASSIFIER in branches:
                raise InputError(
                    f"labels contains the null label {model.null_label}, for which {self.guidance} guidance is "
                    "undefined. Give every sample a class."
                )
            branches |= {Branch.UNCONDITIONAL}

        reason = None if model.p is None else get_untrained_branch_reason(branches, model.p)
        reason = reason or self.get_untrained_later_reason(w, model.later_p)
        if reason:
            raise InputError(
                f"{self.guidance} at w={w:g} cannot be sampled from this model: {reason}. "
                "Use a model that was trained with 0 < p < 1."
            )

    def _compute_step_times(self, schedule: Schedule) -> list[float]:
        """Return the step boundaries on `schedule`, from 0 to 1.

        A fixed-step solver has `steps` equal steps, which `shift` then moves. For an adaptive solver, the only inner
        boundaries are the ends of the guidance interval, where the field is discontinuous.
        """
        if self.solver.adaptive:
            return sorted({0.0, *self.guidance.get_switch_times(schedule), 1.0})

        times = [index / self.steps for index in range(self.steps + 1)]
        if self.shift == 1:
            return times

        # The noise level shift · β/α occurs on the linear path at the time α / (α + shift · β).
        coefficients = schedule.at(torch.tensor(times[1:-1], dtype=torch.float64))
        linear_times = coefficients.alpha / (coefficients.alpha + self.shift * coefficients.beta)
        return [0.0, *schedule.time_of(linear_times).tolist(), 1.0]

    @torch.no_grad()
    def _integrate_batch(self, request: SamplingRequest, indices: range, weights: Sequence[float] = ()) -> SampleBatch:
        """Draw the samples at `indices` once for each of `weights`, or once at `request.w` if there are none.

        The result is grouped by weight, and every weight uses the same noise and labels. `request` is not validated.
        """
        model = request.model
        schedule = self.grid or model.schedule
        batch_slice = slice(indices.start, indices.stop)
        repeat_count = len(weights) or 1

        def repeat_on_device(values: Tensor) -> Tensor:
            return torch.cat([values.to(model.device)] * repeat_count)

        if request.noise is None:
            x = repeat_on_device(sample_noise(request.seed, indices, model.shape))
        else:
            x = repeat_on_device(request.noise[batch_slice])

        def draw_step_noise(step_index: int) -> Tensor:
            noise = sample_noise(request.seed, indices, model.shape, draw_index=step_index + 1)
            return repeat_on_device(noise).to(x)

        w: GuidanceWeight = request.w
        if weights:
            w = reshape_per_sample(x.new_tensor(weights).repeat_interleave(len(indices)), x)

        branches = Branches(
            model=model,
            labels=repeat_on_device(request.labels[batch_slice]),
            schedule=schedule,
            negative_labels=None if request.negative is None else repeat_on_device(request.negative[batch_slice]),
            weak_model=request.weak,
            classifier=request.classifier,
        )
        samples = self.integrate(branches, x, [w, *self.later_weights.values()], draw_step_noise)
        return SampleBatch(samples, branches.forward_pass_count)


def to_label_tensor(model: Flow, labels: Any, name: str = "labels") -> Tensor:
    """Convert `labels` to an int64 tensor, (N,).

    Args:
        model: The model whose classes the labels refer to.
        labels: A sequence, array or tensor of class indices, which may include `model.null_label`.
        name: The name of the argument, for error messages.

    Raises:
        InputError: If `labels` is empty, is not one-dimensional, or has a value that is not a label of `model`.
    """
    try:
        tensor = torch.as_tensor(labels)
    except (TypeError, ValueError):
        raise InputError(
            f"{name}={format_short_repr(labels)} is not a list of numbers. "
            "Use model.data.classes.index(name) to convert a class name to its index."
        ) from None

    if tensor.ndim != 1 or len(tensor) == 0 or tensor.is_floating_point():
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)} and dtype {tensor.dtype}. "
            "Pass a non-empty list of integers, one for each sample."
        )
    if tensor.min() < 0 or tensor.max() > model.null_label:
        invalid_label = int(tensor.min() if tensor.min() < 0 else tensor.max())
        raise InputError(
            f"{name} contains {invalid_label}. Each label must be between 0 and {model.null_label - 1}, "
            "or be the model's null_label."
        )
    return tensor.long()


def _infer_device(function: VelocityFunction, noise: Tensor | None) -> torch.device:
    """Return the device of the last parameter of `function`, or else that of `noise`, or else the CPU."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    if parameters:
        return parameters[-1].device
    return torch.device("cpu") if noise is None else noise.device


def _build_callable_flow(
    function: VelocityFunction,
    noise: Tensor | None,
    shape: Sequence[int] | None,
    null_label: int | None,
    schedule: Schedule | str | Mapping[str, Any] | None,
) -> CallableFlow:
    """Wrap `function` as a `Flow`. `shape` defaults to that of one sample of `noise`, and `schedule` to "linear".

    Raises:
        InputError: If `function` is not callable, or both `shape` and `noise` are None.
    """
    if not callable(function):
        raise InputError(
            f"model={format_short_repr(function)} is not callable. Pass a cfg-core model, or a callable (x, t, y) that "
            "returns the velocity."
        )
    if shape is None:
        if noise is None:
            raise InputError("The sample shape of a plain callable (x, t, y) is unknown. Pass shape= or noise=.")
        shape = noise.shape[1:]

    return CallableFlow(
        function=function,
        schedule=SCHEDULES.build(schedule or "linear"),
        shape=tuple(shape),
        function_null_label=null_label,
        input_device=_infer_device(function, noise),
    )


def _bind_callable_conditions(flow: CallableFlow, values: Mapping[str, Any]) -> Flow:
    """Bind `values` to a plain callable whose `y` is a dictionary of conditions, and test that it is deterministic."""
    flow.condition_order = tuple(values)
    bound_flow = BoundFunction(flow, flow.function, convert_to_tensors(values))
    validate_flow_determinism(bound_flow, torch.arange(bound_flow.null_label), "model")
    return bound_flow


def sample(
    model: Flow | VelocityFunction,
    labels: Any,
    w: float | Sequence[float] | Mapping[str, float] = 1.0,
    *,
    noise: Tensor | None = None,
    seed: int = 0,
    guidance: Guidance | GuidanceFunction | str | Mapping[str, Any] = "cfg",
    solver: Solver | str | Mapping[str, Any] = "midpoint",
    steps: int = 25,
    grid: Schedule | str | Mapping[str, Any] | None = None,
    shift: float = 1.0,
    negative: Any = None,
    weak: Flow | None = None,
    classifier: NoiseAwareClassifier | None = None,
    batch_size: int | None = None,
    shape: Sequence[int] | None = None,
    null_label: int | None = None,
    schedule: Schedule | str | Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> Tensor:
    """Draw one sample for each label.

    `guidance`, `solver`, `grid` and `schedule` take a name, or a mapping of `name` and options, as in a config file.

    Args:
        model: A cfg-core model, or a plain callable that maps `x`, (N, *shape), `t`, (N,), and `y`, (N,), to the
            velocity, (N, *shape). t = 0 is noise and t = 1 is data.
        labels: The class index of each sample, as a sequence, array or tensor, (N,). For named conditions, a mapping
            from each name to its N values. A plain callable then receives `y` as a dictionary, with None for each
            dropped condition.
        w: The guidance weight. 0 is unconditional, and 1 is conditional without guidance. For several conditions, one
            weight for all, a list in their order, or a mapping by name, in which the default is 1.
        noise: The initial noise, (N, *shape). By default, that of sample i depends only on `seed` and i.
        seed: The seed of the default initial noise and of a stochastic solver's noise.
        guidance: The guidance method. A custom function may take the place of the name.
        solver: The ODE or SDE solver.
        steps: The number of solver steps. An adaptive solver ignores it.
        grid: The schedule to integrate on. The default is the model's schedule.
        shift: A factor on the noise level β/α of every step. Above 1, more steps are taken at high noise.
        negative: A class index for each sample to guide away from, in place of the null label, (N,).
        weak: The weak model, which autoguidance requires.
        classifier: The classifier, which classifier guidance requires. The default is `model` if it is also a
            classifier, as `GaussianMixture` is.
        batch_size: The maximum number of samples to integrate at once. The default depends on the model.
        shape: For a plain callable, the shape of one sample. It is required unless `noise` is set.
        null_label: For a plain callable, the label that selects the unconditional velocity. Guidance requires it.
        schedule: For a plain callable, the schedule on which its velocity is defined. The default is "linear".
        verbose: Whether to show the progress of a slow call on stderr.

    Returns:
        The solver's end points, (N, *shape), in the model's space and without clamping.

    Raises:
        InputError: If an argument is invalid, or the guidance method requires a network or branch that is missing.
    """
    if not isinstance(model, Flow):
        model = _build_callable_flow(model, noise, shape, null_label, schedule)
    else:
        for name, value in (("shape", shape), ("null_label", null_label), ("schedule", schedule)):
            if value is not None:
                raise InputError(
                    f"{name}={format_short_repr(value)} applies only to a plain callable, and a cfg-core model "
                    f"defines its shape, null_label and schedule itself. Remove {name}."
                )

    if isinstance(labels, Mapping):
        if isinstance(model, CallableFlow):
            model = _bind_callable_conditions(model, labels)
        else:
            model = bind_conditions(model, labels)
        weak = weak and bind_conditions(weak, labels)
        labels = torch.arange(model.null_label)
    w, later_weights = resolve_weights(w, model.condition_order)

    sampler_values = {"guidance": guidance, "solver": solver, "steps": steps, "grid": grid, "shift": shift}
    sampler = Sampler.from_mapping(sampler_values | {"later_weights": later_weights})

    labels = to_label_tensor(model, labels)
    if negative is not None:
        negative = to_label_tensor(model, negative, name="negative")
        if len(negative) != len(labels):
            raise InputError(
                f"negative has length {len(negative)}, but labels has length {len(labels)}. "
                "Pass one negative label for each sample."
            )
    if classifier is None and isinstance(model, NoiseAwareClassifier):
        classifier = model

    request = SamplingRequest(
        model=model,
        labels=labels,
        w=w,
        seed=seed,
        noise=noise,
        negative=negative,
        weak=weak,
        classifier=classifier,
    )
    with show_progress("sampling", verbose):
        return torch.cat(list(sampler.iter_samples(request, batch_size)))
