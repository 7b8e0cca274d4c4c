"""Tests of the manual as a built site."""

import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT, open_browser_page


@pytest.mark.slow
def test_site_renders_formulas_and_images_without_outside_hosts(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", tmp_path]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)

    requested_urls = []
    with open_browser_page(offline=True) as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        for name in ("guidance", "methods", "statistics", "distillation"):
            page.goto((tmp_path / f"explanation/{name}.html").as_uri())
            assert page.locator("article math").count() > 0
            # A dollar sign or a backslash is left by a formula or a LaTeX command that was not converted.
            assert not set(page.inner_text("article")) & {"$", "\\"}
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

    assert requested_urls
    assert [url for url in requested_urls if not url.startswith(("file:", "data:"))] == []
