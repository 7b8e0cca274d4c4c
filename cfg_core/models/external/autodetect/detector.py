"""Running the convention, label and goodness-of-fit tests on one external model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from cfg_core.data.dataset import Dataset
from cfg_core.flow.determinism import validate_flow_determinism
from cfg_core.flow.noise import sample_noise
from cfg_core.models.codecs import Codec, ModelSpace, Units
from cfg_core.models.external.autodetect.candidates import (
    BestCandidate,
    compute_candidate_penalties,
    has_lower_error,
    has_required_fields,
    select_best_candidate,
)
from cfg_core.models.external.autodetect.denoising import DenoisingTest, guard_index_errors
from cfg_core.models.external.autodetect.detection import DetectionResult
from cfg_core.models.external.autodetect.error_hints import explain_call_errors
from cfg_core.models.external.autodetect.goodness_of_fit import measure_fit
from cfg_core.models.external.autodetect.labels import LabelDetector, LabelMapping
from cfg_core.models.external.conventions import Conventions
from cfg_core.models.external.diffusers_unet import PRETRAINED_KEY
from cfg_core.models.external.discrete import DDPM
from cfg_core.models.external.flow_adapter import Network
from cfg_core.utils.acceleration import get_default_device

_MAX_TEST_OUTPUT_LABEL_COUNT = 16


@dataclass
class ConventionDetector:
    """Detects an external model's conventions, class order and null label from its errors on real samples.

    Attributes:
        cpu_network: The model on the CPU, where an invalid time or label raises a recoverable exception.
        load_network: Returns the model on another device.
        dataset: The source of the real samples.
        declared: The config values of the fields of `Conventions` that the user set.
        label_mapping: The class order and null label that the config states or implies.
        codec: The codec of a latent model.
        has_computed_test_outputs: Whether `compute_test_outputs` has been called.
    """

    cpu_network: Network
    load_network: Callable[[torch.device], Network]
    dataset: Dataset
    declared: Mapping[str, Any]
    label_mapping: LabelMapping
    codec: Codec | None = None
    has_computed_test_outputs: bool = False

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one model input, which is the latent shape if there is a codec."""
        return self.codec.shape if self.codec else self.dataset.info.shape

    @cached_property
    def _candidate_penalties(self) -> dict[Conventions, float]:
        """Every candidate, with a factor on its errors that grows as it departs from declarations and defaults."""
        units_options: list[Units] = ["standardised"]
        is_diffusers_vae = self.codec and isinstance(self.codec.source, str)
        if not is_diffusers_vae:  # A diffusers VAE always takes pixels in [-1, 1].
            units_options.append((0, 1) if self.dataset.info.is_images else "own")
        return compute_candidate_penalties(self.declared, units_options)

    @cached_property
    def runnable_conventions(self) -> Conventions:
        """The candidate closest to the declarations under which the model runs without an exception.

        Raises:
            InputError: If the model fails under every candidate. The message has the first exception.
        """
        errors: dict[Any, Exception] = {}
        for candidate in sorted(self._candidate_penalties, key=self._candidate_penalties.__getitem__):
            if (candidate.schedule, candidate.time) in errors:
                continue
            try:
                self._compute_output(candidate, int(self.label_mapping.class_labels[0]))
            except Exception as error:  # For example, a timestep embedding raises for a float time.
                errors[candidate.schedule, candidate.time] = error
            else:
                return candidate

        first_error = next(iter(errors.values()))
        for (schedule, _), timestep_error in errors.items():
            if isinstance(schedule, DDPM):  # A model with fewer timesteps raises a different error for integer times.
                if str(timestep_error) != str(first_error):
                    first_error.add_note(f"With {schedule.last_timestep + 1:,} integer timesteps: {timestep_error}")
                break
        with explain_call_errors(PRETRAINED_KEY, self._shape):
            raise first_error

    def validate_determinism(self, conventions: Conventions) -> None:
        """Raise an `InputError` if repeated calls with one input give different outputs under `conventions`."""
        labels = torch.arange(len(self.label_mapping.classes))
        validate_flow_determinism(
            conventions.build_flow(self._call_with_error_context, self._shape, labels), labels, PRETRAINED_KEY
        )

    @torch.no_grad()
    def validate_time_range(self, conventions: Conventions) -> None:
        """Raise an `InputError` if the model fails near either end of its time range, as with too few timesteps."""
        flow = conventions.build_flow(self._call_with_error_context, self._shape, torch.tensor([0]))
        flow.velocity(sample_noise(0, range(2), self._shape), torch.tensor([0.0, 0.95]), torch.tensor([0, 0]))

    def compute_test_outputs(self) -> Tensor:
        """Return the model's outputs on fixed inputs, and set `has_computed_test_outputs`.

        They serve as the fingerprint of a model whose state cannot be inspected.
        """
        self.has_computed_test_outputs = True
        labels = range(len(self.label_mapping.classes))[:_MAX_TEST_OUTPUT_LABEL_COUNT]
        return torch.cat([self._compute_output(self.runnable_conventions, label) for label in labels])

    def get_assumed_conventions(self) -> Conventions:
        """Return the conventions for a model that is too weak to test, or whose data has no samples.

        They are the declared ones if those include `predicts` and `schedule`. Otherwise they are
        `runnable_conventions`, which `validate_conventions` later rejects.
        """
        return (
            Conventions.from_values(**self.declared)
            if has_required_fields(self.declared)
            else self.runnable_conventions
        )

    def run_detection(self, known_conventions: Conventions | None = None) -> DetectionResult:
        """Detect the conventions, class order and null label on the real samples, and test the goodness of fit.

        The model runs on the default device. The result is neither cached nor validated against the declarations.

        Args:
            known_conventions: The conventions, if the model's files state them. Then only the labels are tested.
        """
        test = self._build_denoising_test()
        label_detector = self._build_label_detector(test, known_conventions or self.runnable_conventions)
        if known_conventions:
            beats_baseline = True
            mapping, is_order_confirmed = label_detector.detect_class_order()
        else:
            best, mapping, is_order_confirmed = self._select_conventions_and_mapping(test, label_detector)
            label_detector.conventions = best.conventions
            beats_baseline = best.beats_baseline

        has_labelled_data = bool(self.dataset.info.classes)
        ignores_labels = label_detector.ignores_labels
        has_reliable_errors = is_order_confirmed if has_labelled_data else beats_baseline
        null_label, acts_as_null = label_detector.detect_null_label(
            mapping, is_testable=has_reliable_errors and not ignores_labels
        )

        fit = None
        if known_conventions:
            convention_values = {}
        elif beats_baseline:
            convention_values = label_detector.conventions.to_dict()
            fit_mapping = mapping if has_labelled_data else mapping._replace(null_label=null_label)
            fit = measure_fit(test, label_detector.conventions, label_detector.build_sample_labels(fit_mapping))
        else:
            convention_values = self.get_assumed_conventions().to_dict()

        # A conditional model that receives random labels is not a posterior mean under any conventions.
        has_valid_labels = has_labelled_data or null_label is not None or ignores_labels
        return DetectionResult(
            conventions=convention_values,
            is_weak=not beats_baseline,
            relative_error=fit.relative_error if fit else None,
            avoidable_error=fit.avoidable_error if fit and has_valid_labels else 0.0,
            classes=mapping.classes,
            order_is_sure=is_order_confirmed,
            null_label=null_label,
            null_acts=acts_as_null,
            # A declared null label states that the model is meant to be conditional.
            is_unconditional=ignores_labels and null_label is None,
        )

    def _call_with_error_context(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Call `cpu_network`, and convert its errors to an `InputError` that explains the required signature."""
        with explain_call_errors(PRETRAINED_KEY, self._shape):
            return self.cpu_network(x, t, y)

    @torch.no_grad()
    def _compute_output(self, conventions: Conventions, label: int) -> Tensor:
        """Return the velocity for `label` on two fixed inputs, on the CPU, where an invalid label is recoverable."""
        flow = conventions.build_flow(self.cpu_network, self._shape, torch.tensor([label]))
        return flow.velocity(sample_noise(0, range(2), self._shape), torch.tensor([0.1, 0.6]), torch.tensor([0, 0]))

    def _build_denoising_test(self) -> DenoisingTest:
        """Load the model and any codec on the default device, and return a test of them on the real samples."""
        device = get_default_device()
        data = self.dataset.info
        network = self.cpu_network
        if device.type != "cpu":
            network = guard_index_errors(self.load_network(device), self.cpu_network)
        codec = self.codec and self.codec.load(data, device)
        return DenoisingTest(network, self._shape, self.dataset, lambda units: ModelSpace(data, device, units, codec))

    def _build_label_detector(self, test: DenoisingTest, conventions: Conventions) -> LabelDetector:
        """Return a `LabelDetector` for `test` and `conventions` that starts from `label_mapping`.

        The declared null label is dropped if the model raises for it or for the last class's label. If the model has
        too few labels even for the classes, its exception is propagated.
        """

        @cache
        def try_compute_output(label: int) -> Tensor | None:
            """Return the model's velocity for `label` on fixed inputs, or None if the model raises."""
            try:
                return self._compute_output(conventions, label)
            except Exception:  # A model may raise any type for an invalid label.
                return None

        classes, null_label = self.label_mapping
        if null_label is not None:
            last_class_label = int(self.label_mapping.class_labels[-1])
            if try_compute_output(null_label) is None or try_compute_output(last_class_label) is None:
                null_label = None
        if try_compute_output(len(classes) - 1) is None:
            self._compute_output(conventions, len(classes) - 1)  # This raises the model's exception for the user.

        return LabelDetector(
            test=test,
            conventions=conventions,
            data_classes=self.dataset.info.classes,
            declared=LabelMapping(classes, null_label),
            compute_output=try_compute_output,
        )

    def _select_conventions_and_mapping(
        self, test: DenoisingTest, label_detector: LabelDetector
    ) -> tuple[BestCandidate, LabelMapping, bool]:
        """Select the conventions and the label mapping jointly, since testing either one requires the other.

        Returns:
            The best candidate, the best mapping, and whether the errors confirm that mapping.
        """
        select_candidate = partial(select_best_candidate, test, self._candidate_penalties)
        mapping = label_detector.declared
        best = select_candidate(label_detector.build_sample_labels(mapping))

        # Wrong labels make a good model appear weak, or favour wrong conventions. If either may have happened, the
        # selection is repeated with each possible null label, which does not depend on the class order.
        starting_conventions = [best.conventions]
        if not best.beats_baseline or self._candidate_penalties[best.conventions] > 1:
            null_label_results = [select_candidate(labels) for labels in label_detector.build_null_label_batches()]
            starting_conventions.append(self.runnable_conventions)
            starting_conventions += [result.conventions for result in null_label_results]
            best = next((result for result in [best, *null_label_results] if result.beats_baseline), best)

        for conventions in dict.fromkeys(starting_conventions):
            alternative_mapping, _ = replace(label_detector, conventions=conventions).detect_class_order()
            if alternative_mapping == mapping:
                continue
            competitor = select_candidate(label_detector.build_sample_labels(alternative_mapping))
            if has_lower_error(test, competitor, best):
                best = competitor
                mapping = alternative_mapping

        if mapping != label_detector.declared:
            return best, mapping, True
        _, is_order_confirmed = replace(label_detector, conventions=best.conventions).detect_class_order()
        return best, mapping, is_order_confirmed
