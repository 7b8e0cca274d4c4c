"""The help text that errors include about a callable's signature and the conventions that can be declared."""

from collections.abc import Iterator
from contextlib import contextmanager

from cfg_core.errors import InputError
from cfg_core.user_code import wrap_user_errors

_REMEDIES = """\
The model is called as model(x, t, y). x is float32 ({dimensions}), t is float32 (N,) or, on a DDPM schedule, int64 \
timesteps (N,), and y is int64 labels (N,). It must return one tensor shaped like x.
With data.conditions, y is a dictionary of each condition's values, or of None if it is dropped.
For another signature, pass a wrapper to cfg_core.run, or let the factory take device and return one:
    network = network.to(device).eval()
    return lambda x, t, y: network(t, x, y)  # time first
    return lambda x, t, y: network(x, t, y)[0]  # the prediction is the first of several outputs
    return lambda x, t, y: network(x, t, {{"label": y}})  # labels in a dict
    return lambda x, sigma, y: network(x, -2 * sigma.log(), y)  # log-SNR as time, with model.schedule=edm
These schedules can be declared, with model.predicts, model.time, model.units and model.null_label:
    model.schedule=edm  # a denoiser D(z + sigma * noise, sigma, y)
    'model.schedule={{name: ddpm_linear, timesteps: 250}}'  # integer timesteps other than 1,000
    'model.schedule={{name: ddpm_scaled_linear, beta_start: 0.0015, beta_end: 0.0195, timesteps: 1000}}'
    'model.schedule={{name: ddpm, betas: betas.txt}}'  # any betas, as a file or a list
    model.schedule=linear  # or cosine, polynomial, linear_vp, ddpm_linear, ddpm_cosine"""


def describe_remedies(shape: tuple[int, ...]) -> str:
    """Return help text on how a model for samples of `shape` is called, with example wrappers and settings."""
    return _REMEDIES.format(dimensions=", ".join(map(str, ("N", *shape))))


@contextmanager
def explain_call_errors(key: str, shape: tuple[int, ...]) -> Iterator[None]:
    """Turn an error from calling the model into an `InputError` that names `key` and ends with help text.

    The help text is `describe_remedies(shape)`.
    """
    try:
        with wrap_user_errors(key):
            yield
    except InputError as error:
        raise InputError(f"{error}\n{describe_remedies(shape)}") from None
