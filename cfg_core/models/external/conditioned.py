"""External models of `data.conditions`: callables whose `y` is a dictionary, with None for each dropped condition."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo, Dataset
from cfg_core.errors import InputError
from cfg_core.flow.conditions import BoundFunction, ConditionValues
from cfg_core.flow.model import Flow
from cfg_core.flow.noise import sample_noise
from cfg_core.models.codecs import Codec, ModelSpace
from cfg_core.models.conditions import parse_conditions
from cfg_core.models.external.autodetect.candidates import select_best_candidate
from cfg_core.models.external.autodetect.detection import DetectionResult, get_or_detect
from cfg_core.models.external.autodetect.detector import ConventionDetector
from cfg_core.models.external.autodetect.goodness_of_fit import measure_fit
from cfg_core.models.external.autodetect.labels import LabelMapping
from cfg_core.models.external.conventions import Conventions
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY
from cfg_core.models.external.flow_adapter import ExternalFlow, Network
from cfg_core.models.external.pretrained import PretrainedFlow, UnvalidatedDetection
from cfg_core.models.external.source import ModelContext, ModelSource
from cfg_core.models.factories import compute_callable_digest
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.base_config import serialize_config

_CPU = torch.device("cpu")
_TEST_ROW_COUNT = 16  # The conditions of this many training samples are used to test and to hash the callable.


def _encode_images(data: DataInfo, values: ConditionValues) -> dict[str, Any]:
    """Return the raw conditions `values` as a callable receives them, with each image as floats in [-1, 1]."""
    encoded: dict[str, Any] = dict(values)
    for condition in data.conditions:
        if condition.kind == "image":
            encoded[condition.name] = condition.data.encode(encoded[condition.name])
    return encoded


class ConditionFlow(ExternalFlow):
    """The flow of a callable `network(x, t, y)` whose `y` has the values of each of `data.conditions`, or None.

    Args:
        network: The callable.
        conventions: Its prediction, schedule and time argument.
        shape: The shape of one sample in its space.
        data: The description of the data.
        device: The device of its inputs.
    """

    def __init__(
        self, network: Network, conventions: Conventions, shape: tuple[int, ...], data: DataInfo, device: torch.device
    ) -> None:
        label_map = torch.zeros(1, dtype=torch.long, device=device)
        super().__init__(shape, conventions.build_flow(network, shape, label_map).schedule, label_map)
        self.data = data
        self.condition_order = tuple(condition.name for condition in data.conditions)
        self._network = network
        self._conventions = conventions

    def get_network(self) -> Any:
        """Return the callable `network`."""
        return self._network

    def bind_conditions(self, values: Any) -> Flow:
        """Return a flow in which label i selects row i of `values`, in any form that `parse_conditions` accepts."""
        return self.bind_raw_conditions(parse_conditions(self.data, values))

    def bind_raw_conditions(self, values: ConditionValues) -> Flow:
        """Return a flow in which label i selects row i of `values`, as `Dataset.get_raw_conditions` gives them."""
        return BoundFunction(self, self.velocity, _encode_images(self.data, values))

    def velocity(self, x: Tensor, t: Tensor, y: Any, **network_arguments: Any) -> Tensor:
        """Call the network with the dictionary of conditions `y`, and convert its prediction to the velocity."""
        if not isinstance(y, Mapping):
            raise InputError(f"This model takes a mapping with the condition(s) {', '.join(self.condition_order)}.")

        def call_network(x: Tensor, t: Tensor, _labels: Tensor) -> Tensor:
            return self._network(x, t, y, **network_arguments)

        flow = self._conventions.build_flow(call_network, self.shape, self._rows)
        return flow.velocity(x, t, self._rows.expand(len(x)))


def _call_on_training_rows(network: Network, dataset: Dataset, x: Tensor, t: Tensor, rows: Tensor) -> Tensor:
    """Call `network` with the conditions of the training samples at `rows`, (N,)."""
    values = _encode_images(dataset.info, dataset.get_raw_conditions(dataset.train, rows.cpu().numpy()))
    conditions = {name: value.to(x.device) if isinstance(value, Tensor) else value for name, value in values.items()}
    return network(x, t, conditions)


class _RowDetector(ConventionDetector):
    """A `ConventionDetector` for a network whose labels are indices into the training split."""

    def run_detection(self, known_conventions: Conventions | None = None) -> DetectionResult:
        """Detect the conventions on real samples with their own conditions, and test the goodness of fit."""
        test = self._build_denoising_test()
        best = select_best_candidate(test, self._candidate_penalties, torch.from_numpy(test.sample_indices))
        if not best.beats_baseline:
            conventions = self.get_assumed_conventions().to_dict()
            return DetectionResult(conventions=conventions, is_weak=True, classes=(), null_label=None)

        fit = measure_fit(test, best.conventions, best.labels)
        return DetectionResult(
            conventions=best.conventions.to_dict(),
            relative_error=fit.relative_error,
            avoidable_error=fit.avoidable_error,
            classes=(),
            null_label=None,
        )


class ConditionedCallable(PretrainedFlow):
    """A user's callable that takes `data.conditions`. Its classes are numbered as in the data."""

    kind: Literal["conditioned"] = "conditioned"  # type: ignore[assignment]

    def __hash__(self) -> int:
        return hash(self.key)

    @classmethod
    def matches_source(cls, source: ModelSource) -> bool:
        """Return False, since this kind replaces `PretrainedFlow` only once the data's conditions are known."""
        return False

    def load(self, device: torch.device) -> Flow:
        """Load the flow on `device`, with a `decode` that converts solver outputs to the data's units."""
        flow: Any = ConditionFlow(self._load_network(device), self._conventions, self.input_shape, self.data, device)
        autoencoder = self.codec.load(self.data, device) if self.codec else None
        flow.decode = ModelSpace(self.data, device, self._conventions.units, autoencoder).decode
        return flow

    @classmethod
    def _detect_conventions(
        cls, source: ModelSource, context: ModelContext, fields: Mapping[str, Any], inherited: Mapping[str, Any]
    ) -> UnvalidatedDetection:
        """Test the callable on the data, and detect the conventions that neither the config nor `inherited` has.

        Raises:
            InputError: If `model.null_label` or `model.classes` is set, or if the callable cannot be run.
        """
        config = context.model_config
        for key in ("null_label", "classes"):
            if getattr(config, key) is not None:
                raise InputError(
                    f"model.{key}: with data.conditions, the model receives the data's class indices, and None for a "
                    f"dropped condition. Convert them in the factory, and remove model.{key}."
                )

        declared = dict(inherited)
        for key, value in serialize_config(config).items():
            if key in Conventions._fields and value is not None:
                declared[key] = value

        with wrap_user_errors(PRETRAINED_KEY):
            codec = Codec.from_source(config.codec, context.dataset.info) if config.codec else None
            code = UserCode.from_reference(source.location, PRETRAINED_KEY)
            model, result = cls(source=code, codec=codec, **fields)._inspect_callable(context.dataset, declared)
        return UnvalidatedDetection(model=model, result=result, declared=declared, assumed_classes=())

    def _inspect_callable(self, dataset: Dataset, declared: dict[str, Any]) -> tuple[Any, DetectionResult]:
        """Hash, run and validate the callable, and return a copy with its digest and conventions, and the detection."""
        assert isinstance(self.source, UserCode)
        network = self._load_network(_CPU)
        row_names = tuple(map(str, range(min(_TEST_ROW_COUNT, len(dataset.train)))))
        detector = _RowDetector(
            cpu_network=partial(_call_on_training_rows, network, dataset),
            load_network=lambda device: partial(_call_on_training_rows, self._load_network(device), dataset),
            dataset=dataset,
            declared=declared,
            label_mapping=LabelMapping(row_names, None),
            codec=self.codec,
        )

        # The network is hashed before its first call, which may add state to it.
        digest = compute_callable_digest(network, self.source, self.data, detector.compute_test_outputs)
        detector.validate_determinism(detector.runnable_conventions)
        result = get_or_detect(detector.run_detection, self._replace_fields(weights=digest).key, declared)
        model = self._apply_detection(result)
        detector.validate_time_range(model._conventions)

        if detector.has_computed_test_outputs:
            # Some state cannot be inspected, so the digest covers test outputs. They must use the detected conventions.
            network = self._load_network(_CPU)
            compute_outputs = partial(model._compute_row_outputs, network, dataset, len(row_names))
            digest = compute_callable_digest(network, self.source, self.data, compute_outputs)
        return model._replace_fields(weights=digest), result

    @torch.no_grad()
    def _compute_row_outputs(self, network: Network, dataset: Dataset, row_count: int) -> Tensor:
        """Return the velocities on fixed noise over the time range, for the conditions of the first training rows."""
        rows = torch.arange(row_count)
        flow = self._conventions.build_flow(partial(_call_on_training_rows, network, dataset), self.input_shape, rows)
        return flow.velocity(sample_noise(0, range(row_count), self.input_shape), (rows + 0.5) / row_count, rows)
