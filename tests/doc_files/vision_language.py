from PIL import Image


def prepare(folder):
    Image.new("RGB", (200, 50), "orange").save(folder / "fox.jpg")
