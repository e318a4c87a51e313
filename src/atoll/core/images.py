"""Images, and the content of messages that hold them.

A message's content is a string or, only if it holds an image, a list of blocks in the shape that chat templates take:
`{"type": "text", "text": str}` and `{"type": "image", "image": Image}`.
"""

import base64
import binascii
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 36_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # others, such as EPS, would run outside programs
PLACEHOLDER = "<image>"  # this marks where an image goes in a task's prompt
_WEB_FORMATS = re.compile(rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)")
# This has the hash and size of recent files by their digests, since an agent sends its whole history in each request.
_recent: dict[bytes, tuple[str, int, int]] = {}

Content = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Image:
    """An image as a person sees it: upright, in RGB, on white. Two are equal if their pixels are."""

    hash: str
    width: int
    height: int
    file: bytes | Callable[[], bytes] = field(repr=False, compare=False)  # an image file, or a function that reads it
    path: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def read(cls, data: bytes) -> "Image":
        """Make an image from the bytes of an image file. Raises `ValueError` with the cause."""
        if len(data) > MAX_BYTES:
            raise ValueError(f"the image file is over {MAX_BYTES // 2**20} MB")
        digest = hashlib.sha256(data).digest()
        hash_and_size = _recent.get(digest)
        if not hash_and_size:
            picture = _decode(data)
            hash_and_size = _hash(picture), picture.width, picture.height
            if len(_recent) >= 10_000:
                _recent.clear()
            _recent[digest] = hash_and_size
        return cls(*hash_and_size, data)

    @classmethod
    def of(cls, picture: "PIL.Image.Image") -> "Image":
        """Make an image from a Pillow image."""
        picture = _normalised(picture)
        return cls(_hash(picture), picture.width, picture.height, _png(picture))

    @classmethod
    def from_uri(cls, uri: str) -> "Image":
        """Make an image from a `data:` URI. Raises `ValueError`."""
        head, _, body = uri.partition(",")
        if not (head[:5].lower() == "data:" and head.lower().endswith(";base64")):
            raise ValueError("it is not a data: URI in base64")
        try:
            return cls.read(base64.b64decode("".join(body.split()).rstrip("=") + "==", b"-_"))
        except binascii.Error:
            raise ValueError("its base64 is damaged") from None

    def pixels(self) -> "PIL.Image.Image":
        """Return it as a Pillow image. Raises `ValueError` if its file has changed."""
        if not callable(self.file):
            return _decode(self.file)
        with suppress(ValueError, OSError):
            picture = _decode(self.file())
            if _hash(picture) == self.hash:
                return picture
        raise ValueError(f"the image {self.path} has changed or gone since it was read")

    @property
    def png(self) -> bytes:
        return _png(self.pixels())

    @property
    def uri(self) -> str:
        """A `data:` URI, which model APIs take. A web format is kept, since a photograph's PNG may be too large."""
        data = self.data
        kind = _WEB_FORMATS.match(data)
        return data_uri(data, f"image/{kind.lastgroup}") if kind else data_uri(self.png, "image/png")

    @property
    def data(self) -> bytes:
        """The bytes of its original file."""
        return self.file() if callable(self.file) else self.file

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.hash, self.width, self.height, self.data)  # another machine has not got the file

    def __deepcopy__(self, _: object) -> "Image":
        return self


@dataclass(frozen=True)
class ImageSpan:
    """Where an image is in a sequence: `ids[start:end]` stand for it."""

    start: int
    end: int
    image: Image


def content(parts: Iterable[str | Image]) -> Content:
    """Return the content of a message that has these parts, in order."""
    parts = list(parts)
    if all(isinstance(part, str) for part in parts):
        return "\n".join(str(part) for part in parts)
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
        if part
    ]


def with_paragraph(given: Content, note: str) -> Content:
    """Return the content with `note` as a last paragraph."""
    return f"{given}\n\n{note}" if isinstance(given, str) else content([*parts_of(given), f"\n{note}"])


def place_images(text: str, images: Sequence[Image]) -> Content:
    """Put each image at its placeholder in `text`. With too few placeholders, the first images go before the text."""
    first_piece, *pieces = text.split(PLACEHOLDER, len(images))
    unplaced = len(images) - len(pieces)
    parts: list[str | Image] = [*images[:unplaced], first_piece]
    for image, piece in zip(images[unplaced:], pieces, strict=True):
        parts += [image, piece]
    return content(parts)


def parts_of(given: Content | None) -> list[str | Image]:
    """Split content into texts and images. It takes any API's blocks whose images are inline. Raises `ValueError`."""
    return [_part(block) for block in given] if isinstance(given, list) else [given or ""]


def _part(block: Any) -> str | Image:
    if not isinstance(block, dict):
        return str(block)
    if not is_image_block(block):
        return str(block.get("text") or "")
    return block["image"] if isinstance(block.get("image"), Image) else Image.from_uri(image_location(block) or "")


def is_image_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in ("image", "image_url", "input_image")


def image_location(block: dict[str, Any]) -> str | None:
    """Return the URI or path in an image block of OpenAI, Anthropic or transformers, or in a hub data set's cell."""
    for key in ("bytes", "image", "image_url", "source", "url", "data", "base64", "path"):
        value = block.get(key)
        if isinstance(value, dict):
            return image_location(value)
        if value and isinstance(value, str):
            encoded = key in ("bytes", "data", "base64") and not value.startswith("data:")
            return f"data:;base64,{value}" if encoded else value
    return None


def data_uri(data: bytes, kind: str = "") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def for_openai(given: Content) -> Content:
    """Return the content as Chat Completions takes it."""
    if isinstance(given, str) or not images_of(given):
        return given
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.uri}}
        for part in parts_of(given)
    ]


def images_of(given: Content | None) -> list[Image]:
    return [part for part in parts_of(given) if isinstance(part, Image)]


def text_of(given: Content | None) -> str:
    """Return the content as text, with `[image]` for each image."""
    return "\n".join(part if isinstance(part, str) else "[image]" for part in parts_of(given))


def _decode(data: bytes) -> "PIL.Image.Image":
    from PIL import Image as Pillow

    try:
        with Pillow.open(io.BytesIO(data), formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Pillow.DecompressionBombError
            return _normalised(opened)
    except Pillow.DecompressionBombError:
        raise ValueError(f"the image has over {MAX_PIXELS // 10**6} million pixels") from None
    except Pillow.UnidentifiedImageError:
        raise ValueError(f"it is not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"the image is damaged: {error}") from None


def _hash(picture: "PIL.Image.Image") -> str:
    return hashlib.sha256(b"%d %d " % picture.size + picture.tobytes()).hexdigest()[:32]


def _png(picture: "PIL.Image.Image") -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _normalised(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Return the picture upright, in RGB, on white, and without metadata."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave a white page
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture
