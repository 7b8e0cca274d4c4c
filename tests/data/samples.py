"""Builders of small datasets in every supported format, and helpers that load and compare them."""

import gzip
import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image

from cfg_core.data.config import DataConfig
from cfg_core.data.loading import load_dataset
from tests.support import require_fashion_mnist

CLASS_COLOURS = {"deep red": (200, 30, 30), "绿色": (30, 200, 30), "blue 2": (30, 30, 200)}


def load_source(source, **options):
    """Load `source` for training, with `options` as the other keys of the `data` section."""
    return load_dataset(DataConfig(source=str(source), **options))[0]


def load_with_messages(source, **options):
    """Return the dataset, and its skip descriptions and notes as one string."""
    dataset, skipped = load_dataset(DataConfig(source=str(source), **options))
    return dataset, "\n".join([*skipped, *dataset.notes])


def get_labelled_samples(dataset, split):
    """Return the sorted (bytes, class name) pairs of the samples in `split`."""
    return to_labelled_samples(split[:].numpy(), [dataset.info.classes[label] for label in split.labels])


def get_all_labelled_samples(dataset):
    """Return the sorted (bytes, class name) pairs of both splits."""
    return sorted(get_labelled_samples(dataset, dataset.train) + get_labelled_samples(dataset, dataset.held_out))


def to_labelled_samples(images, labels):
    """Return the sorted (bytes, class name) pairs of `images` and `labels`."""
    return sorted((image.tobytes(), str(label)) for image, label in zip(images, labels, strict=True))


def load_fashion_mnist(count):
    """Return the first `count` training images of Fashion-MNIST, of shape (count, 28, 28), and their labels."""

    def read_idx(part, header_bytes):
        content = gzip.decompress((require_fashion_mnist() / f"train-{part}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return read_idx("images-idx3", 16).reshape(-1, 28, 28)[:count], read_idx("labels-idx1", 8)[:count]


def build_noise_images(count=12, side=8):
    """Return random uint8 images of shape (count, side, side), and alternating labels 0 and 1."""
    return np.random.default_rng(0).integers(0, 256, (count, side, side), np.uint8), np.arange(count) % 2


def save_image(image, path, **options):
    """Save an array or a Pillow image to `path`, and create its directory."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(path, **options)


def write_class_directories(images, labels, root="class_directories"):
    """Write `images` as root/label/index.png, and return `root`."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(image, f"{root}/{label}/{index}.png")
    return root


def write_metadata_directory(images, columns, root="listed", name="metadata.csv"):
    """Write `images` and a CSV or JSON Lines metadata file with `columns`, and return `root`."""
    rows = []
    for index, image in enumerate(images):
        save_image(image, f"{root}/{index}.png")
        cells = {column: str(values[index]) for column, values in columns.items()}
        rows.append({"file_name": f"{index}.png", **cells})

    if name.endswith("jsonl"):
        lines = [json.dumps(row) for row in rows]
    else:
        lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    Path(root, name).write_text("\n".join(lines) + "\n", "utf-8")
    return root


def write_parquet(path, images, columns, class_names=None):
    """Write `images` and `columns` to one Parquet file. `class_names` makes the label column a ClassLabel."""

    def encode_image(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    columns = {name: np.asarray(values).tolist() for name, values in columns.items()}
    table = pa.table({"image": [encode_image(image) for image in images], **columns})
    if class_names:
        features = {"label": {"names": class_names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        pq.write_table(table, file)


def write_hub_parquet(images, labels, root="parquet", split="train", class_names=None):
    """Write one split in the Hugging Face hub's layout, and return `root`."""
    write_parquet(f"{root}/data/{split}-00000-of-00001.parquet", images, {"label": labels}, class_names)
    return root


def write_idx(stem, images, labels):
    """Write the IDX files of `images` and `labels`, with names that start with `stem`."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        Path(f"{stem}-{kind}-ubyte").write_bytes(header + array.tobytes())


def write_npz(images, labels, path="arrays.npz"):
    """Write `images` and `labels` as the arrays x and y, and return `path`."""
    np.savez(path, x=images, y=labels)
    return path


def write_mixed_format_directory(root="photos"):
    """Write three imbalanced single-colour classes in mixed sizes, modes and formats, and return `root`."""
    rng = np.random.default_rng(0)
    for class_index, (name, colour) in enumerate(CLASS_COLOURS.items()):
        for index in range(12 + 6 * class_index):
            pixels = (colour + rng.normal(0, 8, (*rng.integers(16, 40, 2), 3))).clip(0, 255).astype(np.uint8)
            mode, suffix = [("RGB", "JPG"), ("P", "gif"), ("RGBA", "PNG"), ("CMYK", "jpeg"), ("RGB", "webp")][index % 5]
            save_image(Image.fromarray(pixels).convert(mode), f"{root}/{name}/image {index}.{suffix}")
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        save_image(pixels, f"{root}/{name}/rotated.jpg", exif=exif)
        save_image(pixels[..., 0], f"{root}/{name}/grey.png")
        save_image(pixels[..., 1].astype(np.uint16) * 257, f"{root}/{name}/16-bit.tif")
        save_image(pixels, f"{root}/{name}/.ipynb_checkpoints/image-checkpoint.png")
        for system_file in (".DS_Store", f"{name}/Thumbs.db", f"{name}/._image 0.JPG"):
            Path(root, system_file).write_bytes(b"\0\1")
    return root
