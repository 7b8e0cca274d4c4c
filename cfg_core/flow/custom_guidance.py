"""Custom guidance methods, which a user defines as a function that combines or evaluates velocities."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Self

import torch
from pydantic import ConfigDict, PrivateAttr, model_validator
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.flow.branches import Branches
from cfg_core.flow.callable_flow import validate_velocity
from cfg_core.flow.guidance import Guidance, GuidanceState, GuidanceWeight
from cfg_core.flow.mock_flow import MockFlow
from cfg_core.flow.model import Branch, Flow
from cfg_core.user_code import UserCode, accepts_argument, validate_signature, wrap_user_errors
from cfg_core.user_code.session import select_absolute_paths
from cfg_core.utils.formatting import format_short_repr
from cfg_core.utils.hashing import compute_hash

GuidanceFunction = Callable[..., Tensor]

_CONFIG_KEY = "sample.guidance"
_BASIC_ARGUMENTS = ("conditional", "unconditional", "w", "x", "t")
# These affect the cost and the valid solvers, so they are passed only to a function that names them, not to **kwargs.
_EXPLICIT_ARGUMENTS = ("velocity", "y", "null_label", "t_next", "model")
_SAMPLER_ARGUMENTS = (*_BASIC_ARGUMENTS, *_EXPLICIT_ARGUMENTS)
_TEST_BATCH_SIZE = 5
_TIME_TOLERANCE = 1e-9  # A solver's time for the end of a step differs from the step boundary by rounding.


def _compute_linear_velocity(
    branches: Branches, solver_time: float, /, x: Tensor, t: float, y: Tensor | int, **network_arguments: Any
) -> Tensor:
    """Evaluate the model on the linear path. With the first two arguments bound, this is the argument `velocity`.

    Args:
        branches: The networks and labels of the batch.
        solver_time: The time, on the solver's schedule, at which the custom function was called.
        x: Any number of noisy samples on the linear path, (M, *shape).
        t: Their time on the linear path.
        y: Their labels, (M,), or one label for all of them.
        **network_arguments: Keyword arguments of the network.

    Returns:
        The velocities on the linear path, (M, *shape).

    Raises:
        ValueError: If an argument has an invalid shape, or `t` is outside [0, 1].
    """
    if x.shape[1:] != branches.model.shape:
        raise ValueError(f"velocity got x of shape {tuple(x.shape)}. Pass samples of shape {branches.model.shape}.")
    if torch.as_tensor(t).ndim or not 0 <= t <= 1:
        raise ValueError(f"velocity got t={format_short_repr(t)}. Pass one number from 0 to 1 for the whole batch.")
    labels = y if isinstance(y, Tensor) else branches.labels.new_full((len(x), *branches.labels.shape[1:]), y)
    if labels.shape[:1] != x.shape[:1]:
        raise ValueError(f"velocity got y of shape {tuple(labels.shape)} for {len(x)} samples. Pass a label for each.")

    schedule = branches.schedule
    # Converting the solver's own time back would round it, which can select another timestep of a discrete model.
    if t != float(schedule.at(solver_time).linear_time):
        solver_time = float(schedule.time_of(torch.tensor(float(t), dtype=torch.float64)))
    coefficients = schedule.at(solver_time)
    scaled_x = x * coefficients.scale
    velocity = branches.compute_for_labels(scaled_x, solver_time, labels, **network_arguments)
    return coefficients.to_linear(velocity, scaled_x)


class CustomGuidance(Guidance):
    """A guidance method defined by a user's function: u = function(conditional, unconditional, w, x, t, **options).

    The function declares any subset of these arguments, and receives them by name. `conditional`, `unconditional`,
    `x` and the result have shape (N, *shape), and `w` and `t` are floats. All are on the linear path, where the clean
    estimate is x + (1 − t) u. Every config key that is not a field of `Guidance` is passed to the function.

    It may also declare these arguments:

        velocity    velocity(x, t, y, **kwargs) evaluates the model on the linear path, and counts the forward passes.
        y           The labels, (N,).
        null_label  The label of the unconditional velocity.
        t_next      The first step boundary after t.
        model       The network that `velocity` calls, for the function to modify temporarily.
    """

    model_config = ConfigDict(extra="allow")
    _source: UserCode | GuidanceFunction | None = PrivateAttr(None)

    # The function may give w any meaning, so it is called at w = 0 and w = 1 too.
    is_affine = False
    is_conditional_at_one = False

    @classmethod
    def from_config(cls, values: Mapping[str, Any], source: UserCode | GuidanceFunction | None = None) -> Self:
        """Build a custom guidance method from its config.

        Args:
            values: The options, and as `name` either the function or a reference such as "rules.py:my_rule".
            source: The code to use instead of resolving the reference, such as the copy that a study stored.

        Raises:
            InputError: If an option is invalid.
        """
        name = values["name"]
        if callable(name):
            source = name
            name = getattr(source, "__name__", type(source).__name__)

        guidance = cls.from_mapping({**values, "name": name})
        guidance._source = source
        return guidance

    @model_validator(mode="after")
    def _validate_option_names(self) -> Self:
        """Raise `ValueError` if an option has the name of an argument that the sampler passes, such as `w` or `x`."""
        reserved_names = set(_SAMPLER_ARGUMENTS) & set(self.options)
        if reserved_names:
            name = min(reserved_names)
            raise ValueError(
                f"{name}={format_short_repr(self.options[name])} cannot be an option of a custom guidance function, "
                f"because the sampler passes {name} itself. Remove or rename the option."
            )
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The config values that are passed to the function as keyword arguments."""
        return self.model_extra or {}

    @property
    def has_weight(self) -> bool:  # type: ignore[override]
        """Whether the function has a parameter `w`."""
        return "w" in self._argument_names

    @property
    def uses_step_times(self) -> bool:  # type: ignore[override]
        """Whether the function has a parameter `t_next`."""
        return "t_next" in self._argument_names

    @property
    def has_singular_end(self) -> bool:
        """Whether the function has a parameter `t_next`, which is undefined at t = 1."""
        return self.uses_step_times

    @property
    def uses_network(self) -> bool:  # type: ignore[override]
        """Whether the function has a parameter `velocity` or `model`, so that calling it requires a network."""
        return not {"velocity", "model"}.isdisjoint(self._argument_names)

    @cached_property
    def code(self) -> UserCode:
        """The function's source code: that passed to `from_config`, or else the code that `name` refers to.

        It is read once, and is pickled with this object for the workers. A function object has no such code.
        """
        if isinstance(self._source, UserCode):
            return self._source
        return UserCode.from_reference(self.name, _CONFIG_KEY)

    def discard_code(self) -> None:
        """Clear the cached source code and all values derived from it, so that the next plan reads it again."""
        for name in ("code", "_argument_names", "_cache_key_values"):
            self.__dict__.pop(name, None)

    def get_key_values(self) -> dict[str, Any]:
        """Return the values for a cache key, with the name and any file paths replaced by content digests."""
        return super().get_key_values() | self._cache_key_values

    def __str__(self) -> str:
        """Return `label` if it is set, or else the function's name, without its file, followed by the options."""
        formatted_options = super().__str__().removeprefix(self.name)
        return self.label or self._function_name + formatted_options

    def get_required_branches(self, w: float) -> frozenset[Branch]:
        """Return the conditional branch, and the unconditional one if the function can evaluate it, for every `w`."""
        if {"unconditional", "null_label"} & set(self._argument_names):
            return self.conditional_branches | self.base_branches
        return self.conditional_branches

    def is_unguided(self, w: float) -> bool:
        """Return False, because the function may modify the conditional velocity at any `w`."""
        return False

    def can_batch_weight(self, w: float) -> bool:
        """Return False, because the function is documented to receive `w` as a float."""
        return False

    def apply_formula(
        self, branches: Branches, w: GuidanceWeight, state: GuidanceState, x: Tensor, t: float
    ) -> tuple[Tensor, Tensor | None]:
        """Call the function on the inputs converted to the linear path, and convert its velocity back.

        Returns:
            The function's velocity, and the conditional velocity or None. A function that calls `velocity` is charged
            for the conditional velocity only if it has the parameter `conditional` or `unconditional`.

        Raises:
            InputError: If the function fails, or returns anything but a tensor of the shape of `x`.
        """
        names = self._argument_names
        coefficients = branches.schedule.at(t)
        available_arguments = {
            "w": w,
            "x": x / coefficients.scale,
            "t": float(coefficients.linear_time),
            "velocity": partial(_compute_linear_velocity, branches, t),
            "y": branches.labels.clone(),
            "null_label": branches.model.null_label,
            "model": branches.model.get_network(),
        }
        if "t_next" in names:
            next_time = next(time for time in state.times if time > t + _TIME_TOLERANCE)
            next_coefficients = branches.schedule.exactly_at(torch.tensor(next_time, dtype=torch.float64))
            available_arguments["t_next"] = float(next_coefficients.linear_time)

        conditional = None
        if "unconditional" in names:
            unconditional, conditional = branches.compute_pair(x, t)
            available_arguments["unconditional"] = coefficients.to_linear(unconditional, x)
        elif "conditional" in names or "velocity" not in names:
            conditional = branches.compute_conditional(x, t)
        if conditional is not None:
            available_arguments["conditional"] = coefficients.to_linear(conditional, x)

        guided = self._call_function({name: available_arguments[name] for name in names})
        validate_velocity(guided, x, self._error_prefix)
        return coefficients.from_linear(guided.to(x.dtype), x), conditional

    def validate_on_flow(self, flow: Flow) -> None:
        """Call the function once on random samples, so that an error is reported before any worker starts.

        Raises:
            InputError: If the function fails, or returns anything but a tensor of the input's shape. Unless it uses the
                network, the tensor must be finite.
        """
        w = 2.0
        t = 0.5
        x = torch.randn(_TEST_BATCH_SIZE, *flow.shape, generator=torch.Generator().manual_seed(0))
        branches = Branches(flow, torch.zeros(_TEST_BATCH_SIZE, dtype=torch.long), flow.schedule)

        with torch.no_grad():
            guided, _ = self.apply_formula(branches, w, GuidanceState(times=(0, t, 0.75, 1)), x, t)
        # An untrained network ignores its label, so a function that normalizes a difference of its outputs gives NaN.
        if not self.uses_network and not guided.isfinite().all():
            raise InputError(
                f"{self._error_prefix} returned NaN or infinity for random samples at w={w:g} and t={t:g}. "
                "It must return finite values for finite inputs."
            )

    def validate_on_test_input(self, shape: tuple[int, ...]) -> None:
        """Call `validate_on_flow` on a mock flow with samples of `shape`, unless the function requires a network."""
        if not self.uses_network:
            self.validate_on_flow(MockFlow(shape))

    def _call_function(self, arguments: Mapping[str, Any]) -> Any:
        """Return the function's result for `arguments` and `options`, or raise `InputError` if it fails."""
        # A compiled network would ignore the hooks that the function registers on `model`.
        eager_mode = torch.compiler.set_stance("force_eager") if "model" in arguments else nullcontext()
        # The caller handles an out-of-memory error by reducing the batch size.
        with eager_mode, wrap_user_errors(self._error_prefix, torch.OutOfMemoryError), self._track_dependencies():
            return self._function(**arguments, **self.options)

    @property
    def _error_prefix(self) -> str:
        """The config key and the function's name, with which an error message starts."""
        return f"{_CONFIG_KEY}: {self._function_name}"

    @property
    def _function(self) -> GuidanceFunction:
        """The user's function: the callable that was passed directly, or else the one loaded from `code`."""
        return self._source if callable(self._source) else self.code.load_function()

    @property
    def _function_name(self) -> str:
        """The function's name without its file or module, such as "my_rule" for "rules.py:my_rule"."""
        return self.name.rpartition(":")[2]

    @cached_property
    def _argument_names(self) -> list[str]:
        """The names in `_SAMPLER_ARGUMENTS` that the function accepts. The first access loads the function.

        Raises:
            InputError: If it fails to load, requires an unknown argument, does not accept one of `options`, or accepts
                `channels` while the shared option of that name is set.
        """
        with wrap_user_errors(_CONFIG_KEY):
            function = self._function
        if self.channels is not None and accepts_argument(function, "channels"):
            raise InputError(
                f"{_CONFIG_KEY}: channels={self.channels} is ambiguous, because it is a shared guidance option, and "
                f"{self._function_name} also accepts it as an argument. To pass it to the function, rename the option "
                "and the parameter. To guide only the first channels, remove that parameter and any **kwargs."
            )
        validate_signature(function, _CONFIG_KEY, [*_SAMPLER_ARGUMENTS, *self.options])

        for option in self.options:
            if not accepts_argument(function, option):
                shared_options = ", ".join(name for name in type(self).model_fields if name != "name")
                raise InputError(
                    f"{_CONFIG_KEY}: {self._function_name} has no argument {option}, and {option} is not a shared "
                    f"guidance option ({shared_options}). Remove the option, or add it to the function's parameters."
                )
        parameters = inspect.signature(function).parameters
        basic_names = [name for name in _BASIC_ARGUMENTS if accepts_argument(function, name)]
        return basic_names + [name for name in _EXPLICIT_ARGUMENTS if name in parameters]

    @cached_property
    def _cache_key_values(self) -> dict[str, Any]:
        """The name and options for cache keys, with the code and any file paths replaced by content digests."""
        with wrap_user_errors(_CONFIG_KEY):
            self.code.load_function()
        self.code.declare_paths(select_absolute_paths(self.options.values()))
        code_digest = compute_hash(self.code.extend_key(self.code.key), {})

        values = dict(self.options)
        for name, value in self.options.items():
            for path in select_absolute_paths([value]):
                values[name] = self.code.add_path_dependencies(path) or value
        return values | {"name": code_digest}

    @contextmanager
    def _track_dependencies(self) -> Iterator[None]:
        """Record the files and modules that the function uses within the block, as dependencies of its cache key.

        It does nothing for a function that was passed as an object, which has no cache key.
        """
        if callable(self._source):
            yield
            return
        self.code.declare_paths(select_absolute_paths(self.options.values()))
        with self.code.track_calls():
            yield
