"""Rendering of Plotly figures by kaleido, in a Chrome that has no network access. It requires the extra `figures`."""

import asyncio
import shutil
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Protocol, TypeVar

from choreographer.browsers import BrowserClosedError, BrowserFailedError, Chromium
from kaleido import Kaleido
from kaleido.errors import KaleidoError

from cfg_core.errors import InputError, WorkError

_Result = TypeVar("_Result")

# Chrome contacts its vendor at start-up. The first two flags make every host name and address unreachable.
_OFFLINE_FLAGS = ("--host-resolver-rules=MAP * ^NOTFOUND", "--no-proxy-server", "--disable-background-networking")


class RenderFunction(Protocol):
    """Returns the bytes of `figure` in `file_format`, with `scale` pixels for each pixel of its layout."""

    def __call__(self, figure: dict[str, Any], file_format: str, scale: float) -> bytes: ...


class OfflineChromium(Chromium):
    """A Chrome or Chromium process that cannot connect to any host."""

    def get_cli(self) -> Sequence[str]:
        """Return the browser's command line, with `_OFFLINE_FLAGS`."""
        return [*super().get_cli(), *_OFFLINE_FLAGS]


def find_browser() -> str:
    """Return the path of the installed browser, or raise an `InputError` if there is none. Nothing is downloaded."""
    path = Chromium.find_browser(skip_local=False)
    if not path or not shutil.which(path):
        searched_location = f"at BROWSER_PATH={path}" if path else "on PATH"
        raise InputError(
            f"figures are drawn by Chrome or Chromium, but there is no such browser {searched_location}. "
            "Install one, or set the environment variable BROWSER_PATH to its executable."
        )
    return path


@contextmanager
def open_renderer(browser_path: str) -> Iterator[RenderFunction]:
    """Start the browser at `browser_path`, yield a function that renders a figure, and close the browser.

    Raises:
        WorkError: If the browser fails, or takes too long for a figure.
    """
    # The event loop has a thread of its own, since a notebook already runs one in the calling thread.
    loop = asyncio.new_event_loop()
    with closing(loop), ThreadPoolExecutor(1) as executor:

        def run_coroutine(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
            """Run `coroutine` on the event loop, and return its result."""
            try:
                return executor.submit(loop.run_until_complete, coroutine).result()
            except (BrowserClosedError, BrowserFailedError, KaleidoError, TimeoutError) as error:
                raise WorkError(
                    f"the browser {browser_path} could not draw the figures ({type(error).__name__}). "
                    "Check that it starts, or set the environment variable BROWSER_PATH to another one."
                ) from error

        def render_figure(figure: dict[str, Any], file_format: str, scale: float) -> bytes:
            """Render `figure` at the size in its layout."""
            size = {name: figure["layout"][name] for name in ("width", "height")}
            return run_coroutine(browser.calc_fig(figure, {"format": file_format, "scale": scale, **size}))

        # MathJax would be loaded from a CDN, and would typeset a name with dollar signs as a formula.
        browser = Kaleido(path=browser_path, browser_cls=OfflineChromium, mathjax=False, enable_extensions=False)
        try:
            run_coroutine(browser.open())
            yield render_figure
        finally:
            run_coroutine(browser.close())
