"""Resizing and center-cropping of uint8 images."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from cfg_core.data.config import ResizeMethod
from cfg_core.errors import InputError

_MAX_INTERMEDIATE_PIXELS = 2**26
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def conform_images(images: np.ndarray, shape: tuple[int, int, int], method: ResizeMethod = "adm") -> np.ndarray:
    """Resize images to cover `shape`, crop them about the center, and convert their channels.

    Args:
        images: uint8 array of shape (N, C, H, W).
        shape: The target (channels, height, width).
        method: The value of `data.resize`. For a square target, "adm" gives exactly the pixels of `center_crop_arr`
            in ADM's code (Dhariwal and Nichol 2021). "area" crops first, and then averages whole source pixels.

    Returns:
        uint8 array of shape (N, *shape).

    Raises:
        InputError: If the channel counts differ, and are not a conversion from grey or from RGB to grey.
    """
    if images.shape[1:] == shape:
        return images

    channels, height, width = shape
    resize_batch = _resize_batch_adm if method == "adm" else _resize_batch_area
    pixels = resize_batch(images, height, width)

    if pixels.shape[1] == 3 and channels == 1:
        pixels = (pixels * torch.tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
    elif pixels.shape[1] not in (1, channels):
        raise InputError(
            f"data.channels: images with {pixels.shape[1]} channel(s) cannot be converted to {channels}. "
            "Remove data.channels, or save the images with 1 or 3 channels."
        )
    return pixels.round().clamp(0, 255).byte().expand(-1, channels, -1, -1).numpy()


def needs_resampling(size: tuple[int, int], shape: tuple[int, int, int]) -> bool:
    """Return True if a crop alone cannot bring an image of `size` (height, width) to `shape`."""
    return min(size[0] / shape[1], size[1] / shape[2]) != 1


def _crop_center(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a view of the central `height` x `width` region of the last two axes of `pixels`."""
    top_edge = (pixels.shape[-2] - height) // 2
    left_edge = (pixels.shape[-1] - width) // 2
    return pixels[..., top_edge : top_edge + height, left_edge : left_edge + width]


def _crop_to_aspect_ratio(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the largest central crop of the last two axes of `pixels` with the aspect ratio `height`:`width`."""
    ratio = min(pixels.shape[-2] / height, pixels.shape[-1] / width)
    return _crop_center(pixels, max(1, round(height * ratio)), max(1, round(width * ratio)))


def _resize_batch_area(images: np.ndarray, height: int, width: int) -> torch.Tensor:
    """Center-crop uint8 (N, C, H, W) `images` to the target aspect ratio, and resize them to (height, width).

    Downscaling averages areas, and upscaling is bicubic. The result is float32, on the scale of 0 to 255.
    """
    is_downscaling = images.shape[2] >= height and images.shape[3] >= width
    pixels = torch.from_numpy(_crop_to_aspect_ratio(images, height, width).astype(np.float32))
    return functional.interpolate(pixels, (height, width), mode="area" if is_downscaling else "bicubic")


def _resize_batch_adm(images: np.ndarray, height: int, width: int) -> torch.Tensor:
    """Resize and crop uint8 (N, C, H, W) `images` to float32 (N, C, height, width) with ADM's filter."""
    scale = max(height / images.shape[2], width / images.shape[3])
    if scale > 1 and images.shape[2] * images.shape[3] * scale**2 > _MAX_INTERMEDIATE_PIXELS:
        # Upscaling a strip of 1 x 50,000 pixels before the crop would take gigabytes.
        images = _crop_to_aspect_ratio(images, height, width)
    resized = np.empty((*images.shape[:2], height, width), np.float32)
    # Pillow filters each channel separately, except that it would treat a second or fourth channel as alpha.
    for index in np.ndindex(images.shape[:2]):
        resized[index] = _resize_channel_adm(images[index], height, width)
    return torch.from_numpy(resized)


def _resize_channel_adm(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize one uint8 (H, W) channel to (height, width), as ADM's code (Dhariwal and Nichol 2021) does.

    It is halved with a box filter while at least twice the target, then resized bicubically and center-cropped.
    """
    image = Image.fromarray(pixels)
    while image.height >= 2 * height and image.width >= 2 * width:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = max(height / image.height, width / image.width)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return _crop_center(np.asarray(image), height, width)
