"""Training specs: every input that determines a trained network, independent of the machine that trains it."""

import math
import threading
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from cfg_core.data.dataset import ConditionInfo, DataInfo, Dataset
from cfg_core.data.prompts import TextEncoder
from cfg_core.errors import InputError
from cfg_core.flow.loss import Prediction, TimeSampling, TrainingBatch, compute_flow_matching_loss
from cfg_core.flow.model import Flow
from cfg_core.flow.noise import derive_seed
from cfg_core.flow.schedules import AnySchedule, Schedule
from cfg_core.models.base import FlowModel, Model
from cfg_core.models.codecs import Codec
from cfg_core.models.condition_space import ConditionSpace
from cfg_core.models.conditions import get_embedding_size, load_embeddings, pack_conditions, parse_conditions
from cfg_core.models.initial_weights import InitialWeights
from cfg_core.models.latents import get_or_encode_latents, load_latent_space
from cfg_core.models.networks.classifiers import EvaluatorNetwork, GuidingClassifier
from cfg_core.models.neural_flow import NO_PROMPTS_MESSAGE, NeuralFlow
from cfg_core.registry import NETS
from cfg_core.user_code import UserCode, wrap_user_errors
from cfg_core.utils.base_config import BaseConfig, ComponentConfig
from cfg_core.utils.hashing import compute_hash

# The data statistics are fitted on a prefix of the training split with this many values, or this many samples.
_MAX_FITTING_VALUE_COUNT = 2**23
_MIN_FITTING_SAMPLE_COUNT = 64
# torch initializes weights from its default generator, which all threads share.
_INITIALIZATION_LOCK = threading.RLock()


class TrainedFlow(NeuralFlow):
    """A `NeuralFlow` with the metadata of its training data, as `cfg_core.load` returns it.

    The names of this class, of its methods and of its attributes are hashed by `compute_fingerprint` and must not
    change (see `FlowModule`).

    Attributes:
        data: The metadata of the training data. `data.classes` contains the names of the labels.
        codec: The autoencoder in whose latent space the model operates, if any.
    """

    data: DataInfo
    codec: Codec | None

    def decode(self, x: Tensor) -> Tensor:
        """Convert solver outputs `x`, (N, *shape), to uint8 images or floats in the data's units, (N, *data.shape)."""
        if self.codec:
            return load_latent_space(self.codec, self.data, self.device).decode(x)
        return self.data.decode(x)

    def conditioned(self, values: Any) -> Flow:
        """Return a flow in which label i selects row i of the vector conditions `values`, in the data's units.

        Raises:
            InputError: If the model was not trained on vector conditions.
        """
        return self.bind_embeddings(self.data.embed_conditions(values))

    def bind_conditions(self, values: Any) -> Flow:
        """Return a flow in which label i selects row i of `values`, which maps each of `data.conditions` to its rows.

        Raises:
            InputError: If `values` is not valid for `parse_conditions`.
        """
        return self.bind_embeddings(pack_conditions(self.data, parse_conditions(self.data, values)))

    def prompted(self, prompts: list[str]) -> Flow:
        """Return a flow in which label i selects `prompts[i]`.

        Raises:
            InputError: If the model was not trained on captions.
        """
        if self.data.text_encoder is None:
            raise InputError(NO_PROMPTS_MESSAGE)
        return self.bind_embeddings(TextEncoder(self.data.text_encoder)(prompts))


class TrainingSpec(BaseConfig):
    """The base class of training specs. The fields are stored in checkpoint headers, and determine the cache key.

    Attributes:
        role: The key of the subclass in `SPEC_CLASSES`.
        data: The metadata of the training data.
        flips: Whether training images are randomly flipped horizontally.
        seed: The seed of the initial weights and of the training batches.
        p: The probability of label dropout.
        steps: The number of optimizer steps that the learning rate schedule spans.
        batch_size: The number of samples in each step.
        lr: The peak learning rate.
        warmup: The fraction of `steps` in which the learning rate increases to `lr`.
        weight_decay: The optimizer's weight decay.
        clip: The maximum gradient norm.
        ema: The decay of the exponential moving average of the weights.
        time_sampling: The distribution of the training times t.
        lr_schedule: The learning rate schedule after the warmup.
        optimiser: The name of the optimizer.
        stop_at: The step of an intermediate checkpoint, or None to train for all `steps`.
        codec: The autoencoder in whose latent space the network operates, if any.
        init: The trained weights that training starts from, or None for random weights.
        auxiliary_role: The network's role in a manifest if it only guides another network.
    """

    role: str
    data: DataInfo
    flips: bool
    seed: int = 0
    p: float = 0.0
    steps: int
    batch_size: int
    lr: float
    warmup: float = 0.05
    weight_decay: float = 0.0
    clip: float = 1.0
    ema: float = 0.99
    time_sampling: TimeSampling = "uniform"
    lr_schedule: Literal["cosine", "constant"] = "cosine"
    optimiser: Literal["adamw", "muon"] = "adamw"
    stop_at: int | None = None
    codec: Codec | None = None
    init: InitialWeights | None = None

    format_1_fields = "role seed p batch_size lr warmup weight_decay clip ema time_sampling"
    auxiliary_role: ClassVar[str] = ""

    @cached_property
    def key(self) -> str:
        """The cache key of the trained network: a digest of the fields that `get_key_fields` returns."""
        return compute_hash({name: _to_key_value(value) for name, value in self.get_key_fields().items()})

    def __hash__(self) -> int:
        return hash(self.key)

    def replace_fields(self, **fields: Any) -> Self:
        """Return a validated copy with new values for `fields`. Unlike `model_copy`, it resets cached properties."""
        current_fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**current_fields | fields)

    @property
    def batch_seed(self) -> int:
        """The seed of the batches and dropout masks. With `init`, it differs from that of every preceding run."""
        return derive_seed("continued", self.seed, self.init.generation) if self.init else self.seed

    @property
    def last_step(self) -> int:
        """The step at which training ends."""
        return self.stop_at or self.steps

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one network input, which is the latent shape if there is a codec."""
        return self.codec.shape if self.codec else self.data.shape

    @cached_property
    def file(self) -> str:
        """The path of the checkpoint in the store."""
        return f"checkpoints/{self._format_file_prefix()}-{self.key}.safetensors"

    @property
    def training_spec(self) -> Self:
        """The spec of the training run that produces the weights. It differs from `self` only for post-hoc EMA."""
        return self

    @property
    def averages_file(self) -> str | None:
        """The store path of the running weight averages that post-hoc EMA requires, or None if training saves none."""
        return None

    @property
    def takes_prompts(self) -> bool:
        """Whether the labels of a training batch are embeddings, of prompts or vector conditions."""
        return False

    @property
    def conditions(self) -> tuple[ConditionInfo, ...]:
        """The entries of `data.conditions` that a training batch packs. A classifier reads only the data's labels."""
        return ()

    def get_later_p(self) -> Mapping[str, float]:
        """Return the dropout probability of each of `conditions` after the first, by name and in their order."""
        return {}

    @property
    def is_built_in(self) -> bool:
        """Whether the network is built in. A custom network may draw random numbers, or may not be compilable."""
        return not isinstance(getattr(self, "net", None), UserCode)

    @property
    def user_code(self) -> list[UserCode]:
        """The custom factories of the network and of the codec, which run when the network is loaded."""
        sources = (getattr(self, "net", None), self.codec and self.codec.source)
        return [source for source in sources if isinstance(source, UserCode)]

    def _format_file_prefix(self) -> str:
        """Return the human-readable start of the checkpoint's file name, which precedes the cache key."""
        return self.role

    @abstractmethod
    def build_network(self) -> Any:
        """Build the untrained network, with weights drawn from torch's default generator."""

    def build_seeded_network(self) -> Any:
        """Build the untrained network with the initial weights of `seed`, preserving the global random state."""
        with _INITIALIZATION_LOCK, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed("weights", self.seed))
            return self.build_network()

    def fit_scaling(self, network: Any, dataset: Dataset) -> None:
        """Fit `network.gaussian`, which standardises inputs, in place to the first training samples of `dataset`.

        With a codec, it is fitted to their latents, for which the whole training split is encoded and cached.
        """
        indices = _select_fitting_indices(dataset)
        if self.codec:
            latents = get_or_encode_latents(self.codec, dataset, torch.device("cpu"))
            x = torch.from_numpy(latents[indices])
        else:
            x = self.data.encode(dataset.train[indices])
        network.gaussian.fit(x)

    @abstractmethod
    def compute_losses(self, network: Any, batch: TrainingBatch) -> Tensor:
        """Return the loss of `network` for each sample of `batch`, (N,)."""


def _select_fitting_indices(dataset: Dataset) -> np.ndarray:
    """Return the indices of the first training samples, as many as are used to fit the input statistics."""
    image_shapes = [condition.data.shape for condition in dataset.info.conditions if condition.kind == "image"]
    value_count = max(map(math.prod, [dataset.info.shape, *image_shapes]))
    sample_count = max(_MIN_FITTING_SAMPLE_COUNT, _MAX_FITTING_VALUE_COUNT // value_count)
    return np.arange(min(len(dataset.train), sample_count))


def _to_key_value(value: Any) -> Any:
    """Return the JSON value that represents a spec's field in its cache key."""
    if isinstance(value, UserCode):
        return value.extend_key(value.key)
    if isinstance(value, DataInfo | Codec):
        return value.key
    if isinstance(value, ComponentConfig):
        return value.get_key_values()
    if isinstance(value, InitialWeights):
        return value.model_dump()
    return value


class FlowSpec(TrainingSpec, FlowModel):
    """The spec of a flow model that the study trains.

    Attributes:
        schedule: The noise schedule.
        later_p: The dropout probability of each condition after the first, by name. `p` is that of the first.
        net: The name of a built-in network, or a custom factory.
        width: The network's width, or None for the default of a custom factory.
        depth: The network's depth, or None for the default of a custom factory.
        predicts: The quantity that the network predicts.
        dropout: The dropout probability of the network's hidden activations, or None for the network's default.
        tracks_averages: Whether training also saves the averages that post-hoc EMA requires.
        ema_length: The post-hoc EMA length, for a model that is reconstructed from those averages.
        float32_only: Gives the model a different key from a stored model that was trained in bfloat16.
    """

    role: Literal["flow"] = "flow"
    schedule: AnySchedule
    later_p: dict[str, float] = Field(default_factory=dict)
    net: str | UserCode
    width: int | None
    depth: int | None
    predicts: Prediction
    dropout: float | None = None
    tracks_averages: bool = False
    ema_length: float | None = None
    float32_only: bool = False

    auxiliary_role: ClassVar[str] = "weak model"
    evaluation_task: ClassVar[str] = "cfg_core.execution.tasks.cells.trained_flow:TrainedFlowEvaluationTask"

    @property
    def checkpoint_file(self) -> str:
        """The store path of the checkpoint that training writes, before any post-hoc EMA."""
        return self.training_spec.file

    @property
    def averaged_checkpoint_file(self) -> str | None:
        """The store path of the post-hoc EMA checkpoint, or None if `ema_length` is not set."""
        return self.file if self.ema_length else None

    @property
    def continuous_schedule(self) -> Schedule:
        """The training schedule `schedule`, which is always continuous."""
        return self.schedule

    @property
    def guide_schedule(self) -> Schedule:
        """The schedule of the guiding classifier, which is the flow's training schedule."""
        return self.schedule

    @property
    def training_spec(self) -> Self:
        """The spec of the training run that produces the weights, which is this one without `ema_length`."""
        return self.replace_fields(ema_length=None) if self.ema_length else self

    @property
    def averages_file(self) -> str | None:
        """The store path of the weight averages for post-hoc EMA, or None if they are untracked or `stop_at` is set."""
        if not self.tracks_averages or self.stop_at is not None:
            return None
        return f"checkpoints/averages-{self.training_spec.key}.safetensors"

    @property
    def takes_prompts(self) -> bool:
        """Whether the conditions are embeddings, of a prompt, a vector or `conditions`, instead of class labels."""
        return bool(get_embedding_size(self.data))

    @property
    def conditions(self) -> tuple[ConditionInfo, ...]:
        """The entries of `data.conditions`."""
        return self.data.conditions

    def get_later_p(self) -> Mapping[str, float]:
        """Return `later_p` in the order of the conditions."""
        return {condition.name: self.later_p[condition.name] for condition in self.conditions[1:]}

    @property
    def network_sizes(self) -> dict[str, int]:
        """Those of `width` and `depth` that are set, by name."""
        sizes = {"width": self.width, "depth": self.depth}
        return {name: size for name, size in sizes.items() if size}

    def get_key_fields(self) -> dict[str, Any]:
        """Return the fields that determine the cache key. They omit `tracks_averages`, which changes no weights."""
        return {name: value for name, value in super().get_key_fields().items() if name != "tracks_averages"}

    def _format_file_prefix(self) -> str:
        """Return the start of the checkpoint's file name, such as "p0.1-linear-seed0", with any EMA length."""
        probabilities = "-".join(f"p{p:g}" for p in (self.p, *self.get_later_p().values()))
        prefix = f"{probabilities}-{self.schedule.name}-seed{self.seed}"
        return f"{prefix}-ema{self.ema_length:g}" if self.ema_length else prefix

    def build_weak_spec(self, step_fraction: float, width_fraction: float) -> Self:
        """Return the spec of autoguidance's weak model, with these fractions of `steps` and `width`.

        It starts from random weights even if this model has `init`, from which it would be about as strong.

        Raises:
            InputError: If `width_fraction` is below 1 and `width` is not set.
        """
        if width_fraction < 1 and self.width is None:
            raise InputError(
                f"sample.guidance: weak_width={width_fraction:g} requires model.width. "
                "Set model.width, and accept the argument width in the network's factory."
            )
        steps = max(1, round(self.steps * step_fraction))
        width = self.width and max(1, round(self.width * width_fraction))
        return self.replace_fields(steps=steps, width=width, tracks_averages=False, ema_length=None, init=None)

    def build_network(self) -> TrainedFlow:
        """Build the untrained flow around `net`, or raise an `InputError` if its factory returns no `nn.Module`."""
        class_count = len(self.data.classes)
        factory = self.net.call_factory if isinstance(self.net, UserCode) else NETS[self.net]
        options = {} if self.dropout is None else {"dropout": self.dropout}
        condition_space = self._build_condition_space()
        input_shape, embedding_size = self._get_input_sizes(condition_space)
        net = factory(shape=input_shape, classes=class_count, embedding=embedding_size, **self.network_sizes, **options)
        if not isinstance(net, nn.Module):
            raise InputError(f"model.net: the factory must return a torch.nn.Module, not {type(net).__name__}.")

        model = TrainedFlow(
            net=net.float(),
            shape=self.shape,
            classes=class_count,
            schedule=self.schedule,
            prediction=self.predicts,
            p=self.p,
            embedding=self.data.embedding,
            takes_vectors=bool(self.data.condition_names),
        )
        model.data = self.data
        model.codec = self.codec
        if condition_space:
            model.prompt_space = condition_space
            model.condition_order = tuple(condition.name for condition in self.conditions)
            model.later_p = self.get_later_p()
        return model

    def _build_condition_space(self) -> ConditionSpace | None:
        """Build the untrained encoders of `conditions`, or return None if there are none."""
        return ConditionSpace(self.conditions, self.shape) if self.conditions else None

    def _get_input_sizes(self, condition_space: ConditionSpace | None) -> tuple[tuple[int, ...], int]:
        """Return the shape of the network's x, with any image conditions, and the size of its embedding y, or 0."""
        if condition_space is None:
            return self.shape, self.data.embedding
        return (self.shape[0] + condition_space.channel_count, *self.shape[1:]), condition_space.embedding_size

    def build_test_inputs(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return constant network inputs for a batch of N = `batch_size` samples.

        Returns:
            x, (N, *shape) with the channels of any image conditions; t, (N,); and y. That is either zero embeddings,
            (N, E), or the null label, (N,), which is the largest label that the network must accept.
        """
        input_shape, embedding_size = self._get_input_sizes(self._build_condition_space())
        x = torch.zeros(batch_size, *input_shape)
        t = torch.full([batch_size], 0.5)
        if embedding_size:
            return x, t, torch.zeros(batch_size, embedding_size)
        return x, t, torch.full([batch_size], len(self.data.classes))

    def validate_network(self) -> None:
        """Run one forward pass, so that an error in a custom network is reported in planning and not by a worker.

        Raises:
            InputError: If the network raises an error, returns the wrong shape or has no trainable parameters.
        """
        x, t, y = self.build_test_inputs(2)
        with wrap_user_errors("model.net"), torch.no_grad():
            net = self.build_network().net
            with self.net.track_calls(keeps_modules=True) if isinstance(self.net, UserCode) else nullcontext():
                output_shape = tuple(net(x, t, y).shape)

        if output_shape not in (x.shape, (len(x), *self.shape)):
            raise InputError(
                f"model.net: the network must return the shape of x, {tuple(x.shape)}, not {output_shape}."
            )
        if not any(parameter.requires_grad for parameter in net.parameters()):
            raise InputError(
                "model.net: the network has no parameters with requires_grad=True. Return a trainable module."
            )

    def fit_scaling(self, network: TrainedFlow, dataset: Dataset) -> None:
        """Fit the standardisation of the inputs of `network`, and of any prompt embeddings, in place to `dataset`."""
        super().fit_scaling(network, dataset)
        if network.prompt_space is not None:
            network.prompt_space.fit(load_embeddings(dataset, dataset.train, _select_fitting_indices(dataset)))

    def compute_losses(self, network: TrainedFlow, batch: TrainingBatch) -> Tensor:
        """Return the flow matching loss of each sample of `batch`, (N,), whose labels may be embeddings."""
        if not self.takes_prompts:
            return compute_flow_matching_loss(network, batch, self.predicts)

        # The loss accepts only labels, so each sample's embedding is addressed by its index in the batch.
        indices = torch.arange(len(batch.labels), device=network.device)
        flow = network.bind_embeddings(batch.labels)
        return compute_flow_matching_loss(flow, batch._replace(labels=indices), self.predicts)


def to_flow_spec(model: Model) -> FlowSpec:
    """Assert that `model` is a `FlowSpec`, a flow that the study trains, and return it unchanged with that type."""
    assert isinstance(model, FlowSpec)
    return model


class GuidingClassifierSpec(TrainingSpec):
    """The spec of the noise-aware classifier for classifier guidance.

    Attributes:
        schedule: The noise schedule of the classifier's inputs.
    """

    role: Literal["guide"] = "guide"
    schedule: AnySchedule

    auxiliary_role: ClassVar[str] = "guiding classifier"

    def _format_file_prefix(self) -> str:
        """Return the start of the checkpoint's file name, such as "guide-linear"."""
        return f"guide-{self.schedule.name}"

    def build_network(self) -> GuidingClassifier:
        """Build the untrained noise-aware classifier, with the data's class frequencies as its prior."""
        return GuidingClassifier(self.shape, self.data.counts, self.schedule)

    def compute_losses(self, network: GuidingClassifier, batch: TrainingBatch) -> Tensor:
        """Return the cross-entropy of the classifier on each noisy sample of `batch`, (N,)."""
        log_posterior = network.log_posterior(batch.compute_noisy_samples(self.schedule), batch.t)
        return nn.functional.nll_loss(log_posterior, batch.labels, reduction="none")


class EvaluatorSpec(TrainingSpec):
    """The spec of the evaluator: a classifier or, for vector conditions, a regressor of their standardised values."""

    role: Literal["judge"] = "judge"
    # No other network has this seed, so the evaluator shares neither initial weights nor data order with a guide.
    seed: int = -1
    batch_size: int = 64
    lr: float = 3e-3
    weight_decay: float = 0.01

    @property
    def takes_prompts(self) -> bool:
        """Whether the labels of a training batch are vector conditions, which the evaluator regresses."""
        return bool(self.data.condition_names)

    def build_network(self) -> EvaluatorNetwork:
        """Build the untrained evaluator, with one output for each class or for each entry of a vector condition."""
        return EvaluatorNetwork(self.data.shape, len(self.data.classes or self.data.condition_names))

    def fit_scaling(self, network: EvaluatorNetwork, dataset: Dataset) -> None:
        """Do nothing, since the evaluator's inputs are clean samples, which are already standardised."""

    def compute_losses(self, network: EvaluatorNetwork, batch: TrainingBatch) -> Tensor:
        """Return each clean sample's cross-entropy or, for vector conditions, its mean squared error, (N,)."""
        _, outputs = network(batch.clean)
        if self.data.classes:
            return nn.functional.cross_entropy(outputs, batch.labels, reduction="none")
        targets = batch.labels[:, : outputs.shape[1]]  # The last entry is the null condition's indicator.
        return (outputs - targets).square().mean(1)


SPEC_CLASSES: dict[str, type[TrainingSpec]] = {"flow": FlowSpec, "guide": GuidingClassifierSpec, "judge": EvaluatorSpec}
