"""Detecting which of a model's integer labels is which class, and which is the null label."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cfg_core.flow.noise import create_generator
from cfg_core.models.external.autodetect.denoising import SAMPLE_COUNT, DenoisingTest, is_significantly_lower
from cfg_core.models.external.conventions import Conventions, build_label_map

_RELATIVE_SIGMA_RANGE = (1.0, 4.0)  # A label reduces the error only where the noise obscures the class.
_MAX_EXHAUSTIVE_CLASS_COUNT = 16  # Up to this many classes, every label is evaluated on every sample.
_MAX_ERROR_RATIO = 0.98  # An alternative must reduce the error to this fraction, as well as significantly.
# On a scale from the true label's error (0) to a random label's error (1), an exact null label scores at most 0.5.
_NULL_LABEL_THRESHOLD = 0.75


class LabelMapping(NamedTuple):
    """The mapping from classes to a model's integer labels.

    Attributes:
        classes: The class names in the model's order. They take consecutive labels, skipping `null_label`.
        null_label: The label that means "no class", or None.
    """

    classes: tuple[str, ...]
    null_label: int | None

    @property
    def class_labels(self) -> Tensor:
        """The model's label for each of `classes`."""
        return build_label_map(len(self.classes), self.null_label)[:-1]

    def get_labels(self, class_names: tuple[str, ...]) -> Tensor:
        """Return the model's label for each of `class_names`."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return self.class_labels[[indices[name] for name in class_names]]


@dataclass
class LabelDetector:
    """Tests of a model's class order and null label by their effect on the denoising error.

    Attributes:
        test: The model and the real samples.
        conventions: The conventions to call the model with.
        data_classes: The data set's class names, which is empty for unlabelled data.
        declared: The mapping that the config states or implies.
        compute_output: Returns the model's output for a label on one fixed input, or None if the label is invalid.
    """

    test: DenoisingTest
    conventions: Conventions
    data_classes: tuple[str, ...]
    declared: LabelMapping
    compute_output: Callable[[int], Tensor | None]

    @cached_property
    def _extra_label(self) -> int | None:
        """The label after the last class, which may be a null label, or None if the model has no such label.

        It is None if the model raises, returns non-finite values, or repeats the output of the first or last class.
        """
        class_count = len(self.declared.classes)
        output = self.compute_output(class_count)
        if output is None or not output.isfinite().all():
            return None
        if self._has_equal_outputs(class_count, 0) or self._has_equal_outputs(class_count, class_count - 1):
            return None
        return class_count

    @property
    def ignores_labels(self) -> bool:
        """Whether the model's output is identical for all tested labels.

        It is False for a model with a single class, which cannot be tested.
        """
        other_labels = range(1, len(self.declared.classes))[:_MAX_EXHAUSTIVE_CLASS_COUNT]
        if not other_labels:
            return False
        return all(self._has_equal_outputs(0, label) for label in other_labels) and self._extra_label is None

    def build_sample_labels(self, mapping: LabelMapping) -> Tensor:
        """Return the model's label for each real sample under `mapping`, (SAMPLE_COUNT,).

        For unlabelled data it is the most likely null label, or a random class if the model has no null label.
        """
        if self.data_classes:
            return mapping.get_labels(self.data_classes)[self.test.class_indices]
        null_label = self._get_null_label_candidate(mapping)
        if null_label is None:
            return self._sample_random_labels(mapping)
        return torch.full([SAMPLE_COUNT], null_label)

    def build_null_label_batches(self) -> list[Tensor]:
        """Return constant labels, (SAMPLE_COUNT,), for each common position of a null label: last, and then first.

        The list is empty if the model has no more labels than classes.
        """
        if self._extra_label is None:
            return []
        return [torch.full([SAMPLE_COUNT], label) for label in (self._extra_label, 0)]

    def detect_class_order(self) -> tuple[LabelMapping, bool]:
        """Test the declared mapping against alternatives on increasing sample counts.

        Nothing is tested, and the declared mapping is unconfirmed, if the data is unlabelled or the model ignores
        labels.

        Returns:
            The declared mapping unless another is clearly better, and whether the errors confirm the returned one.
        """
        if not self.data_classes or self.ignores_labels:
            return self.declared, False

        is_exhaustive = len(self.data_classes) == len(self.declared.classes) <= _MAX_EXHAUSTIVE_CLASS_COUNT
        previous_best = None
        for sample_count in self.test.sample_counts:
            if is_exhaustive and sample_count < 2 * len(self.data_classes):
                continue

            errors = {
                mapping: self._compute_errors(self.build_sample_labels(mapping), sample_count)
                for mapping in self._list_candidate_mappings(sample_count, is_exhaustive)
            }
            best = min(errors, key=lambda mapping: float(errors[mapping].mean()))
            baseline_errors = self.test.compute_baseline_errors(
                self.conventions.units, sample_count, _RELATIVE_SIGMA_RANGE
            )

            if best == self.declared:
                competitor_errors = [self._compute_errors(self._sample_random_labels(best), sample_count)]
                competitor_errors += [errors[mapping] for mapping in errors if mapping != best]
                if all(is_significantly_lower(errors[best], competitor) for competitor in competitor_errors):
                    return best, True
            # The best of many mappings can win one round by chance, so an alternative must win two in a row.
            elif best == previous_best and is_significantly_lower(errors[best], baseline_errors):
                is_relabelled = self.build_sample_labels(best) != self.build_sample_labels(self.declared)
                rows = is_relabelled[:sample_count]
                if is_significantly_lower(errors[best][rows], _MAX_ERROR_RATIO * errors[self.declared][rows]):
                    return best, True

            if is_significantly_lower(baseline_errors, errors[best]):
                break
            previous_best = best
        return self.declared, False

    def detect_null_label(self, mapping: LabelMapping, is_testable: bool) -> tuple[int | None, bool | None]:
        """Find the label that behaves as a null label.

        The tested label is the null label of `mapping`, or else the label after the last class. An alternative that
        passes the test with a lower error replaces it. Otherwise the null label of `mapping` is returned even if it
        fails, and the label after the last class only if it passes, or is undecided and is the model's last label.

        Args:
            mapping: The result of `detect_class_order`.
            is_testable: Whether the model's errors are reliable enough to test a label.

        Returns:
            The null label or None, and whether the tested label behaves as one. The second value is None if the
            test was skipped or inconclusive.
        """
        label = self._get_null_label_candidate(mapping)
        if label is None:
            return None, None

        acts_as_null = None
        if is_testable:
            acts_as_null = self._test_null_behaviour(label, mapping)
            for alternative in self._list_alternative_null_labels(label, mapping):
                if self._has_lower_error(alternative, label) and self._test_null_behaviour(alternative, mapping):
                    return alternative, True

        # An undeclared label whose test is inconclusive is accepted only if it is the model's last embedding.
        is_unconfirmed = mapping.null_label is None and not acts_as_null
        if is_unconfirmed and (acts_as_null is False or self.compute_output(label + 1) is not None):
            return None, acts_as_null
        return label, acts_as_null

    def _has_equal_outputs(self, label: int, other_label: int) -> bool:
        """Return True if the model accepts both labels, and gives identical outputs for them on a fixed input."""
        output = self.compute_output(label)
        other_output = self.compute_output(other_label)
        return output is not None and other_output is not None and torch.equal(output, other_output)

    def _get_null_label_candidate(self, mapping: LabelMapping) -> int | None:
        """Return the null label of `mapping`, or else the model's label after the last class, or else None."""
        return self._extra_label if mapping.null_label is None else mapping.null_label

    def _sample_random_labels(self, mapping: LabelMapping) -> Tensor:
        """Return the label of a uniformly random class for each sample, (SAMPLE_COUNT,), with a fixed seed."""
        indices = torch.randint(len(mapping.classes), [SAMPLE_COUNT], generator=create_generator("labels"))
        return mapping.class_labels[indices]

    def _compute_errors(self, labels: Tensor | int, sample_count: int) -> Tensor:
        """Return the relative denoising errors, (sample_count,), with a label for each sample or one for all."""
        sample_labels = torch.as_tensor(labels).expand(SAMPLE_COUNT)[:sample_count]
        return self.test.compute_errors(self.conventions, sample_labels, _RELATIVE_SIGMA_RANGE)

    def _iter_common_mappings(self) -> Iterator[LabelMapping]:
        """Yield the declared, lexicographic (torchvision) and data orders, with the null label last or first."""
        class_orders = [self.declared.classes, tuple(sorted(self.declared.classes))]
        if len(self.data_classes) == len(self.declared.classes):
            class_orders.append(self.data_classes)
        null_labels = [self.declared.null_label]
        if self._extra_label is not None:
            null_labels += [self._extra_label, 0]

        for classes in class_orders:
            for null_label in null_labels:
                yield LabelMapping(classes, null_label)

    def _solve_assignment(self, sample_count: int) -> LabelMapping:
        """Return the mapping with the lowest total error, by linear assignment of classes to labels."""
        class_count = len(self.data_classes)
        labels = range(class_count if self._extra_label is None else class_count + 1)
        class_indices = self.test.class_indices[:sample_count]
        errors = torch.stack([self._compute_errors(label, sample_count) for label in labels], 1)
        cost_matrix = torch.stack([errors[class_indices == index].sum(0) for index in range(class_count)])

        _, assigned_labels = linear_sum_assignment(cost_matrix.numpy())
        classes = tuple(self.data_classes[index] for index in assigned_labels.argsort())
        return LabelMapping(classes, null_label=min(set(labels) - set(assigned_labels), default=None))

    def _list_candidate_mappings(self, sample_count: int, is_exhaustive: bool) -> list[LabelMapping]:
        """Return the mappings to compare, without duplicates on the data's classes, starting with the declared one.

        They are the common class orders and, if `is_exhaustive`, the optimal assignment on `sample_count` samples.
        """
        mappings = list(self._iter_common_mappings())
        if is_exhaustive:
            mappings.append(self._solve_assignment(sample_count))

        unique_mappings: dict[tuple[int, ...], LabelMapping] = {}
        for mapping in mappings:
            unique_mappings.setdefault(tuple(mapping.get_labels(self.data_classes).tolist()), mapping)
        return list(unique_mappings.values())

    def _list_alternative_null_labels(self, label: int, mapping: LabelMapping) -> list[int]:
        """Return the labels other than `label` that could be the null label.

        The candidates are the label after the last class, unless `mapping` assigns it to a class, and for unlabelled
        data also 0. There are none if the model has no more labels than classes.
        """
        if self._extra_label is None:
            return []
        if not self.data_classes:  # The class order is unknown, so the null label may also be the first.
            return [alternative for alternative in (self._extra_label, 0) if alternative != label]
        if self._extra_label == label or self._extra_label in mapping.class_labels:
            return []
        return [self._extra_label]

    def _test_null_behaviour(self, label: int, mapping: LabelMapping) -> bool | None:
        """Return whether the error with `label` is low enough for a null label, or None if that is inconclusive.

        The threshold is `_NULL_LABEL_THRESHOLD` of the distance from the true labels' error to random labels' error.
        For unlabelled data, it is the random labels' error.
        """

        def compute_error_pair(sample_count: int) -> tuple[Tensor, Tensor]:
            """Return the errors with `label`, and the per-sample thresholds that a null label must stay below."""
            threshold = self._compute_errors(self._sample_random_labels(mapping), sample_count)
            if self.data_classes:
                true_label_errors = self._compute_errors(self.build_sample_labels(mapping), sample_count)
                threshold = true_label_errors.lerp(threshold, _NULL_LABEL_THRESHOLD)
            return self._compute_errors(label, sample_count), threshold

        return self.test.compare_sequentially(compute_error_pair)

    def _has_lower_error(self, label: int, other_label: int) -> bool:
        """Return True if the error of `label` is significantly below `_MAX_ERROR_RATIO` times `other_label`'s."""

        def compute_error_pair(sample_count: int) -> tuple[Tensor, Tensor]:
            """Return the errors with `label`, and those with `other_label` times `_MAX_ERROR_RATIO`."""
            errors = self._compute_errors(label, sample_count)
            return errors, _MAX_ERROR_RATIO * self._compute_errors(other_label, sample_count)

        return bool(self.test.compare_sequentially(compute_error_pair))
