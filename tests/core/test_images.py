"""An image is read as a person sees it, or refused with the cause."""

import pickle
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

from atoll.core.images import Image, place_images, text_of
from tests.support.pictures import noise, saved

RED = Pillow.new("RGB", (4, 4), "red")


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_the_same_pixels_are_the_same_image_in_any_format(kind):
    image = Image.read(saved(noise(), kind, lossless=True))
    assert image == Image.of(noise()) == Image.from_uri(image.uri) != Image.of(noise(1))


def test_a_photograph_is_sent_as_it_came():
    image = Image.read(file := saved(noise(), "JPEG"))
    assert image.uri.startswith("data:image/jpeg;") and Image.from_uri(image.uri).data == file
    assert Image.read(saved(noise(), "TIFF")).uri.startswith("data:image/png;base64,iVBOR")


def test_exif_rotation_is_applied_once():
    exif = Pillow.Exif()
    exif[0x0112] = 6
    image = Image.read(saved(noise().rotate(90, expand=True), exif=exif))
    assert image == Image.of(noise()) == Image.read(image.png)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(RED.convert("CMYK"), "JPEG", quality=100), (255, 0, 0)),
        (saved(RED.convert("P"), "GIF"), (255, 0, 0)),
        (saved(Pillow.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Pillow.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Pillow.new("P", (4, 4), 0), transparency=0), (255, 255, 255)),
        (saved(Pillow.new("I;16", (4, 4), 32896)), (128, 128, 128)),
    ],
    ids=["cmyk", "palette", "alpha", "grey-alpha", "palette-alpha", "16-bit"],
)
def test_odd_encodings_have_the_colour_that_a_person_sees(data, colour):
    assert Image.read(data).pixels().getpixel((1, 1)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"<svg/>", "not an image in a known format"),
        (lambda: saved(noise())[:-60], "damaged"),
        (lambda: saved(Pillow.new("1", (6001, 6000))), "over 36 million pixels"),
        (lambda: bytes(20 * 2**20 + 1), "over 20 MB"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        Image.read(make())


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP"]), st.integers(0, 300), st.binary(min_size=1, max_size=2))
def test_a_damaged_file_is_read_whole_or_refused(kind, at, junk):
    data = saved(noise(), kind)
    with suppress(ValueError):
        image = Image.read(data[:at] + junk + data[at + len(junk) :])
        assert Image.read(image.png) == image


def test_a_file_that_changes_is_noticed_and_a_pickle_carries_the_bytes():
    files = [saved(noise())]
    image = replace(Image.read(files[0]), file=lambda: files[-1], path="a.png")
    copy = pickle.loads(pickle.dumps(image))
    files.append(saved(noise(1)))
    assert copy.pixels() == noise()
    with pytest.raises(ValueError, match="has changed"):
        image.pixels()


@pytest.mark.parametrize(
    ("text", "count", "shown"), [("a", 1, "[image]\na"), ("a<image>b", 1, "a\n[image]\nb"), ("<image>", 0, "<image>")]
)
def test_an_image_stands_at_its_placeholder_or_first(text, count, shown):
    assert text_of(place_images(text, [Image.of(RED)] * count)) == shown
