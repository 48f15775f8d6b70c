"""Images as a viewer shows them: upright, in RGB, with white behind whatever is transparent."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxproof.cases.readers.intake import Intake, require_content
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.samples import ImageSample

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_PIXELS = 64_000_000
_MOST_ELONGATION = 100  # processors enlarge the short side, and the long one with it


def reserve_image(path: Path, intake: Intake) -> None:
    """Reads the header only, so that a folder that is too large is refused before any of it is decoded."""
    with _opened(path) as image:
        intake.reserve(path, 3 * image.width * image.height)


def read_image(path: Path, name: str, intake: Intake) -> None:
    with _opened(path) as image:
        pixels = np.asarray(_rgb(ImageOps.exif_transpose(image)))
    intake.add(path, ImageSample(name, pixels))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    require_content(path)
    too_large = OnnxproofError(f"{path} has over {_MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > _MOST_PIXELS:
                raise too_large
            if max(image.size) > _MOST_ELONGATION * min(image.size):
                raise OnnxproofError(f"{path} has one side over {_MOST_ELONGATION} times the other. Crop it.")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except OnnxproofError:
        raise
    except Exception as error:  # damage surfaces as anything from SyntaxError to struct.error
        raise OnnxproofError(
            f"{path} cannot be read as an image ({first_line(error, 120)}). Save it again as PNG or JPEG."
        ) from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion cuts these off at 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("its 32-bit values have no fixed scale")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
