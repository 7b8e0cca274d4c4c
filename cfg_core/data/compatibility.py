"""The check that a trained model generates samples like those of a study's data."""

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.utils.formatting import format_short_repr


def validate_same_samples(trained_data: DataInfo, data: DataInfo, model_label: str) -> None:
    """Raise an `InputError` if the samples' kind, shape or columns differ between `trained_data` and `data`.

    Args:
        trained_data: The data that the model was trained on.
        data: The study's data.
        model_label: The config key and the path of the model, with which the message starts.
    """
    if (trained_data.shape, trained_data.is_images) != (data.shape, data.is_images):
        raise InputError(
            f"{model_label} was trained on {describe_samples(trained_data)}, and the data has "
            f"{describe_samples(data)}. Set data.source, data.size and data.channels so that they agree."
        )
    if data.columns and trained_data.columns and data.columns != trained_data.columns:
        raise InputError(
            f"{model_label} was trained on the columns {format_short_repr(trained_data.columns)}, and the data has "
            f"{format_short_repr(data.columns)}. Set data.source to data with the same columns in the same order."
        )


def describe_samples(data: DataInfo) -> str:
    """Describe the kind and shape of the samples, such as "images of shape (1, 8, 8)"."""
    return f"{'images' if data.is_images else 'values'} of shape {data.shape}"
