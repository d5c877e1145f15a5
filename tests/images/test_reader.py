import contextlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from snugbatch.inputs.colours import parse_colour
from snugbatch.inputs.images import BadImageError, check_image, read_image, read_resized, read_size, resize_bicubic
from tests.images.pictures import difference, encoded, png_chunk, raw_png, scene

RED = (255, 0, 0)
KINDS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"]
READERS = [check_image, read_image, lambda content: read_resized(content, (8, 8))]


def pixels(content, **options):
    return np.asarray(read_image(content, **options)).tolist()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_arrives_upright(kind, orientation):
    content = encoded(scene(320, 160), kind, orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert upright.size == ((160, 320) if orientation > 4 else (320, 160))
    assert read_size(io.BytesIO(content)) == check_image(content) == upright.size
    assert difference(read_image(content), upright) == 0
    box = (10, 30, 130, 110)
    assert difference(read_resized(content, (30, 20), box=box), upright.resize((30, 20), box=box)) < 2


def test_exif_after_the_pixels_of_a_png_counts():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = raw_png(2, 1, 8, 0, [b"\x00\xff"], after=png_chunk(b"eXIf", exif.tobytes()[6:]))
    assert read_size(io.BytesIO(content)) == (1, 2)
    assert pixels(content) == [[[0, 0, 0]], [[255, 255, 255]]]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish", b"Exif\0\0MM\0*\xff\xff\xff\xff"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_does_no_harm(kind, exif):
    assert read_image(encoded(scene(20, 10), kind, exif=exif)).size == (20, 10)


def test_a_picture_is_not_turned_twice():
    image = read_image(encoded(scene(20, 10), "JPEG", 6))
    assert ImageOps.exif_transpose(image).size == image.size == (10, 20)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_writing_on_hidden_black_stays_readable(mode):
    if mode == "P":
        image = Image.frombytes("P", (2, 1), b"\0\1")
        image.putpalette([0] * 6)
        content = encoded(image, transparency=1)
    else:
        image = Image.new(mode, (2, 1))
        image.putalpha(Image.frombytes("L", (2, 1), b"\xff\0"))
        content = encoded(image)
    assert pixels(content) == [[[0, 0, 0], [255, 255, 255]]]
    assert pixels(content, background=RED) == [[[0, 0, 0], [255, 0, 0]]]
    assert read_resized(content, (20, 4), background=RED).getpixel((19, 0)) == RED


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (1, 0, b"\x40", [1]),
        (2, 0, b"\x20", [2]),
        (4, 0, b"\x07", [7]),
        (16, 0, b"\0\0\0\1", [1]),
        (16, 2, bytes(6) + b"\x12\x34" * 3, [0x1234] * 3),
    ],
)
def test_a_transparent_colour_at_any_depth(depth, colour_type, row, transparent):
    chunk = png_chunk(b"tRNS", struct.pack(f">{len(transparent)}H", *transparent))
    assert pixels(raw_png(2, 1, depth, colour_type, [row], chunk), background=RED) == [[[0, 0, 0], [255, 0, 0]]]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("PNG", np.array([[0, 32896, 65535]], "<u2")),
        ("TIFF", np.array([[0, 32896, 65535]], ">u2")),
        ("TIFF", np.array([[0, 32896, 65535]], np.int32)),
        ("TIFF", np.array([[0, 0.502, 1]], np.float32)),
    ],
)
def test_deep_grey_is_scaled_not_clipped(kind, values):
    assert pixels(encoded(Image.fromarray(values), kind)) == [[[0] * 3, [128] * 3, [255] * 3]]


def test_cmyk():
    content = encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), "JPEG")
    assert difference(read_resized(content, (4, 4)), Image.new("RGB", (4, 4), RED)) < 1


def swapped_profile():
    """sRGB, but with red and blue changing places."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def test_a_colour_profile_applies_to_the_picture_and_not_to_the_background():
    content = encoded(Image.new("RGB", (4, 4), RED), icc_profile=swapped_profile())
    assert read_image(content).getpixel((0, 0)) == read_resized(content, (2, 2)).getpixel((0, 0)) == (0, 0, 255)
    content = encoded(Image.frombytes("RGBA", (2, 1), b"\xff\0\0\xff\0\0\0\0"), icc_profile=swapped_profile())
    assert pixels(content, background=RED) == [[[0, 0, 255], [255, 0, 0]]]


@pytest.mark.parametrize(("mode", "profile"), [("RGB", b"rubbish"), ("L", swapped_profile())], ids=["broken", "unfit"])
def test_an_unusable_profile_is_ignored(mode, profile):
    assert pixels(encoded(Image.new(mode, (1, 1), "grey"), icc_profile=profile)) == [[[128, 128, 128]]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = Image.new("RGB", (4, 4), RED), Image.new("RGB", (4, 4), "blue")
    assert difference(read_image(encoded(first, kind, save_all=True, append_images=[second])), first) < 2


@pytest.mark.parametrize("size", [(1001, 751), (500, 375), (250, 187), (100, 75), (31, 23), (1500, 1100)])
def test_a_jpeg_at_reduced_scale_matches_a_full_decode(size):
    content = encoded(scene(1001, 751), "JPEG", quality=95)
    assert difference(read_resized(content, size), read_image(content).resize(size)) < 1.5


@pytest.mark.parametrize("fill_in", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_off_image_is_refused_whatever_pillow_was_told(kind, fill_in, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", fill_in)
    content = encoded(scene(200, 200), kind)
    for read in READERS:
        with pytest.raises(BadImageError, match=r"cut off or corrupt .*; get a whole copy"):
            read(content[: len(content) // 2])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is fill_in


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(100_000)], ids=["end marker", "zeros"])
def test_a_cut_off_jpeg_that_was_patched_up_is_refused(mode, ending):
    content = encoded(scene(200, 200).convert(mode), "JPEG", comment=b"a thumbnail's end \xff\xd9")
    for read in READERS:
        with pytest.raises(BadImageError, match="cut off"):
            read(content[: len(content) // 2] + ending)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_that_ends_in_grey_by_right_is_whole(options):
    image = ImageOps.expand(scene(50, 50), 40, (128, 128, 128))
    assert check_image(encoded(image, "JPEG", **options) + b"a trailer\xff\xd9") == (130, 130)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_300, 13_300), (100_000, 100_000), (1, 2_000_000)])
@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_too_many_pixels_are_refused_from_the_header(size, pillow_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    with pytest.raises(BadImageError, match=r"too large .* at most 175,000,000 pixels"):
        read_size(io.BytesIO(raw_png(*size, 8, 0, [])))


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"])
def test_other_content_is_not_an_image(content):
    with pytest.raises(BadImageError, match="not an image"):
        read_image(content)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(KINDS), st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_clear_error_or_a_picture_of_the_stated_size(kind, changes):
    content = bytearray(encoded(scene(24, 16), kind, 6))
    for place, value in changes:
        content[place % len(content)] = value
    with contextlib.suppress(BadImageError):
        assert read_image(bytes(content)).size == read_size(io.BytesIO(content))


def test_colours_by_name_or_number():
    assert parse_colour("background", "red") == parse_colour("background", "#f00") == RED
    assert parse_colour("background", [255, 0, 0]) == RED
    with pytest.raises(ValueError, match=r"background must be a colour such as .*, not 'reddish'"):
        parse_colour("background", "reddish")
    with pytest.raises(ValueError, match="each part of background must be at most 255, not 256"):
        parse_colour("background", (256, 0, 0))


def test_the_eight_exif_files_give_one_picture(outside_data):
    paths = sorted((outside_data / "odd-images/exif").iterdir())
    pictures = np.array([read_resized(path.read_bytes(), (120, 180)) for path in paths], float)
    pictures[:, 60:120, 40:80] = 0  # Each shows its own number here.
    assert len(paths) == 8
    assert max(difference(picture, pictures[0]) for picture in pictures) < 2


def plain_reading(path, background):
    """What the reader should give, by the shortest way through NumPy."""
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        values = np.asarray(image)[..., None]
        return np.where(values == image.info.get("transparency", -1), background, values / 257)
    layer = image.convert("RGBA")
    if profile := image.info.get("icc_profile"):
        layer = ImageCms.profileToProfile(layer, io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    colour, alpha = np.split(np.asarray(layer, float), [3], axis=2)
    return colour * alpha / 255 + np.array(background) * (1 - alpha / 255)


def test_odd_images_give_the_right_pixels(outside_data):
    paths = sorted((outside_data / "odd-images").glob("*/*"))
    assert len(paths) == 46
    for path in paths:
        content, expected = path.read_bytes(), plain_reading(path, RED)
        image = read_image(content, background=RED)
        assert image.mode == "RGB"
        assert image.size == check_image(content) == read_size(io.BytesIO(content)), path
        assert np.abs(np.asarray(image) - expected).max() <= 1.5, path
        assert difference(read_resized(content, (24, 24), background=RED), image.resize((24, 24))) < 5, path


@given(st.data())
def test_the_resize_goes_across_first(data):
    sides = st.integers(1, 300)
    width, height, size = data.draw(sides), data.draw(sides), data.draw(st.tuples(sides, sides))
    left, right, top, bottom = (data.draw(st.floats(0, 0.49)) * side for side in (width, width, height, height))
    box = (left, top, width - right, height - bottom)
    image = Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))
    # One direction at a time, as Pillow's releases differ in which they take first.
    narrowed = image.resize((size[0], height), Image.Resampling.BICUBIC, (left, 0, box[2], height))
    expected = np.asarray(narrowed.resize(size, Image.Resampling.BICUBIC, (0, top, size[0], box[3])), int)
    assert np.abs(np.asarray(resize_bicubic(image, size, box)) - expected).max() <= 1


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": "hello", "icc_profile": bytes(70_000)}])
def test_the_size_of_a_jpeg_is_in_its_header(mode, options):
    content = encoded(scene(300, 20).convert(mode), "JPEG", **options)
    assert read_size(io.BytesIO(content)) == (300, 20)
    with pytest.raises(BadImageError):
        read_size(io.BytesIO(content[:100]))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_photo_just_within_the_limit_is_read():
    assert read_size(io.BytesIO(raw_png(13_200, 13_200, 8, 0, []))) == (13_200, 13_200)


def test_a_jpeg_with_too_many_pixels_is_refused_from_the_header():
    content = encoded(scene(0x123, 0x45), "JPEG").replace(b"\x08\x00\x45\x01\x23", b"\x08\xf0\x00\xf0\x00")
    with pytest.raises(BadImageError, match="too large"):
        read_size(io.BytesIO(content))
