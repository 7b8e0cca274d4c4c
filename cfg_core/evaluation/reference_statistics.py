"""Statistics files that replace the real samples in the Fréchet distance, for studies and `cfg-core score`."""

import torch

from cfg_core.data.dataset import DataInfo
from cfg_core.data.statistics import has_only_statistics, has_statistics, read_statistics
from cfg_core.errors import InputError
from cfg_core.evaluation.features import FeatureSpace, InceptionFeatures, extract_features
from cfg_core.evaluation.frechet import Gaussian

_CONFIG_KEY = "score.reference"
STATISTICS_ONLY_NOTE = (
    "KID, precision, recall, density and coverage are omitted, with every other metric that needs real samples, "
    "since the reference has only their statistics."
)


def find_statistics_file(space: FeatureSpace, reference: str | None, source: str, data: DataInfo) -> str | None:
    """Return the statistics file to use in `space`, or None to compute the statistics from real samples.

    If there is a file, the network of `space` is loaded and run on the CPU, to check its feature dimension.

    Args:
        space: The feature space.
        reference: The value of `score.reference`, which takes precedence.
        source: The real data's path. If it holds both samples and statistics, the statistics are Inception's.
        data: The description of the real data.

    Raises:
        InputError: If there is a file, and `space` is the evaluator's features or has another dimension.
    """
    source_matches_space = isinstance(space, InceptionFeatures) or has_only_statistics(source)
    path = reference
    if not path and source_matches_space and has_statistics(source):
        path = source
    if not path:
        return None

    mean, _ = read_statistics(path, _CONFIG_KEY)
    cpu = torch.device("cpu")
    extractor = space.build_extractor(data, cpu)
    if extractor is None:
        raise InputError(
            f"{_CONFIG_KEY}: {path} was not made with this study's judge. Set score.features to its feature space."
        )
    test_input = torch.zeros(2, *data.shape, dtype=torch.uint8 if data.is_images else torch.float32)
    features, _ = extract_features(extractor, test_input, len(test_input), cpu)
    if features.shape[1] != len(mean):
        raise InputError(
            f"{_CONFIG_KEY}: {path} has statistics of {len(mean)} features, and {space} has {features.shape[1]}. "
            "Set score.features to the space that they were computed in."
        )
    return path


def load_reference_gaussian(path: str, device: torch.device) -> Gaussian:
    """Load the Gaussian of the statistics file `path` onto `device`."""
    mean, covariance = read_statistics(path, _CONFIG_KEY)
    return Gaussian.from_moments(mean.to(device), covariance.to(device))
