"""The reference to the trained weights from which a model continues training."""

from cfg_core.utils.base_config import BaseConfig


class InitialWeights(BaseConfig):
    """Identifies the source checkpoint of `train.init` by its content. Every field enters the model's cache key.

    Attributes:
        digest: The digest of the source's weights and of the class names that its label embeddings belong to.
        generation: The number of training runs that the source's weights have been through.
        root_seed: The seed of the first of those runs. Models with the same root seed are not independent.
    """

    digest: str
    generation: int
    root_seed: int

    @property
    def file(self) -> str:
        """The store path of the study's own copy of the source checkpoint."""
        return f"init/{self.digest}.safetensors"
