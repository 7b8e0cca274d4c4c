"""The optimized paths of the readers give the same samples as the general ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from cfg_core.data import images as image_module
from cfg_core.data.config import DataConfig
from cfg_core.data.loading import find_scoring_source
from cfg_core.data.sources.numeric_columns import NumericColumns


@pytest.mark.parametrize(
    "texts",
    [["-0", "1"], ["-0", "1.5"], ["-0.0", "2.0"], ["+1", ".5"], ["1e400", "5."], ["0x10", "1"], ["1_0", ""]],
)
def test_parsed_numbers_have_the_bytes_of_pandas(texts):
    cells = pd.DataFrame({"a": texts})
    values = NumericColumns(cells, Path("table.csv"), "line").values["a"].fillna(7)
    expected = pd.to_numeric(cells["a"], errors="coerce").astype(float).fillna(7)
    assert values.to_numpy().tobytes() == expected.to_numpy().tobytes()


@pytest.fixture
def image_directory():
    """Small images of several modes, sizes and orientations, and one truncated file."""
    directory = Path("images")
    directory.mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for mode in ("RGBA", "RGB", "L", "P", "1"):
        image.convert(mode).save(directory / f"{mode}.png")
    image.convert("RGB").save(directory / "rotated.jpg", exif=exif)
    image.convert("CMYK").resize((16, 16)).save(directory / "cmyk.jpg")
    (directory / "truncated.png").write_bytes((directory / "RGB.png").read_bytes()[:-200])
    return directory


@pytest.mark.parametrize("options", [{}, {"size": 5}, {"channels": 1}])
def test_retained_pixels_equal_those_of_a_second_pass(image_directory, monkeypatch, options):
    def decode_images():
        source = find_scoring_source(str(image_directory), DataConfig(skip_bad=True, **options))
        return np.stack([sample.values for sample in source.iter_samples()]), source.skipped

    retained_pixels, skipped = decode_images()
    monkeypatch.setattr(image_module, "_MAX_RETAINED_BYTES", -1)
    expected_pixels, expected_skipped = decode_images()

    assert len(retained_pixels) == 7
    assert np.array_equal(retained_pixels, expected_pixels)
    assert skipped == expected_skipped
    assert "truncated.png" in skipped[0]
