"""Detection of numbered directories that are shards rather than classes."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from cfg_core.data.images import is_image
from cfg_core.data.source import list_files

# The images in a shard of FFHQ, of StyleGAN's and edm2's dataset_tool.py, and of EDM's generate.py --subdirs.
_SHARD_SIZE = 1000
_NUMBER = re.compile(r"[0-9]+")
_NAMED_SHARD = re.compile(r"(shard|chunk|seed)[-_= ]?[0-9]+|(part|batch)[-_= ]?0[0-9]{2,}", re.IGNORECASE)
_PADDED_NUMBER = re.compile(r"0[0-9]{4,}")


def is_numbered(name: str) -> bool:
    """Return True if the directory name `name` is only digits, or a shard name such as shard_3, seed3 or part-003."""
    return bool(_NUMBER.fullmatch(name) or _NAMED_SHARD.fullmatch(name))


def find_shards(directories: Sequence[Path]) -> list[Path]:
    """Return those of `directories` that divide the images by index or by seed, and not by class.

    Directories named like shard_3, chunk-3, seed3, part-003 or batch_003 are shards. Directories named by a bare
    number are shards if their contents show it, so that classes named 0 to 9, or 00000 to 00042 as in GTSRB, remain
    classes. A single shard among other directories is not returned.

    Args:
        directories: Sibling directories that hold images.
    """
    named = [path for path in directories if _NAMED_SHARD.fullmatch(path.name)]
    numbered = [path for path in directories if _NUMBER.fullmatch(path.name)]
    numbered.sort(key=lambda path: int(path.name))
    if numbered and not _are_numbered_shards(numbered):
        numbered = []
    shards = named + numbered
    return shards if len(shards) > 1 or len(shards) == len(directories) else []


def _list_image_stems(directory: Path) -> list[str]:
    """Return the file names, without suffixes, of the images directly in `directory`."""
    return [path.stem for path in list_files(directory) if is_image(path)]


def _are_numbered_shards(directories: Sequence[Path]) -> bool:
    """Return True if the image counts or the file numbers in `directories`, sorted by number, indicate shards.

    They do if the first name starts with 00 and the counts satisfy `_has_shard_sizes`. They also do if the file numbers
    increase across zero-padded directories (00001/img00001000.png), or if each directory is named after the multiple of
    1,000 at which its file numbers start (1000/1234.png).
    """
    stems = [_list_image_stems(directory) for directory in directories]
    if not all(stems):
        return False
    first_name = directories[0].name
    if first_name.startswith("00") and _has_shard_sizes([len(directory_stems) for directory_stems in stems]):
        return True

    index_ranges = list(filter(None, map(_find_index_range, stems)))
    if len(index_ranges) < len(directories):
        return False
    if _PADDED_NUMBER.fullmatch(first_name):
        # The file numbers increase across directories, as in 00001/img00001000.png.
        return all(earlier[1] < later[0] for earlier, later in pairwise(index_ranges))

    # Otherwise each directory must be named after its first index, as in 1000/1234.png.
    numbers = [int(directory.name) for directory in directories]
    return any(numbers) and all(
        number % _SHARD_SIZE == 0 and number <= low and high < number + _SHARD_SIZE
        for number, (low, high) in zip(numbers, index_ranges, strict=True)
    )


def _has_shard_sizes(image_counts: Sequence[int]) -> bool:
    """Return True if the directories' `image_counts` are equal and divisible by 1,000, except for a smaller last one.

    Dataset tools such as StyleGAN's write 1,000 images to each shard directory.
    """
    *full_counts, last_count = image_counts
    return len(set(full_counts)) == 1 and full_counts[0] % _SHARD_SIZE == 0 and last_count < full_counts[0]


def _find_index_range(stems: Sequence[str]) -> tuple[int, int] | None:
    """Return the minimum and the maximum of the last number in each stem, or None if a stem has no number."""
    numbers = [_NUMBER.findall(stem) for stem in stems]
    if not all(numbers):
        return None
    indices = [int(stem_numbers[-1]) for stem_numbers in numbers]
    return min(indices), max(indices)
