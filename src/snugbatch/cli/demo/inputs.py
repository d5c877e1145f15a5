"""The demo's made-up data: small, the same on every run, and as uneven in size as real data."""

import json
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFont

_STORIES, _PAIRS, _PHOTOS, _LINES, _REVIEWS = 1500, 1500, 48, 160, 300

# English and Spanish
_WHO = [
    ("the fox", "el zorro"), ("a baker", "un panadero"), ("the old sailor", "el viejo marinero"),
    ("my sister", "mi hermana"), ("a tired owl", "un búho cansado"), ("the teacher", "la maestra"),
]  # fmt: skip
_DOES = [("finds", "encuentra"), ("paints", "pinta"), ("carries", "lleva"), ("looks for", "busca"), ("sells", "vende")]
_WHAT = [
    ("a lantern", "un farol"), ("the map", "el mapa"), ("three apples", "tres manzanas"),
    ("a wooden boat", "un barco de madera"), ("the last key", "la última llave"), ("warm bread", "pan caliente"),
]  # fmt: skip
_WHERE = [
    ("", ""), ("by the river", "junto al río"), ("at dawn", "al amanecer"), ("in the market", "en el mercado"),
    ("behind the mill", "detrás del molino"), ("every winter", "cada invierno"),
]  # fmt: skip

# The colours of the upper sky, the lower sky, the sun and the land
_HOURS = {
    "at dawn": ("#6f86d6", "#fbc9a5", "#fff4d6", "#37406e"),
    "at noon": ("#3f8fe0", "#cfeaff", "#fffbe0", "#2c6b45"),
    "at sunset": ("#5b3a82", "#ff9a56", "#ffe08a", "#341f3f"),
    "by moonlight": ("#0b1533", "#3d5a8f", "#eef2ff", "#080e22"),
}
_RATIOS = (0.5625, 0.667, 0.75, 1.0, 1.333, 1.5, 1.5, 1.778)


def write_inputs(folder: Path) -> None:
    chance = Random(0)
    for name in ("photos", "lines"):
        (folder / name).mkdir(parents=True, exist_ok=True)

    def write(name: str, lines: list[str]) -> None:
        (folder / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")

    stories = [_story(chance) for _ in range(_STORIES)]
    write("stories.jsonl", [json.dumps(story) for story in stories])
    write("stories.txt", [story["prompt"] + story["completion"] for story in stories])

    english, spanish = zip(*(_sentence(chance, 1 + int(chance.expovariate(0.7))) for _ in range(_PAIRS)), strict=True)
    write("train.en", list(english))
    write("train.es", list(spanish))

    captions = []
    for number in range(_PHOTOS):
        photo, caption = _landscape(chance)
        photo.save(folder / f"photos/{number:02}.jpg", quality=90)
        captions.append(json.dumps({"file_name": f"{number:02}.jpg", "text": caption}))
    write("photos/metadata.jsonl", captions)

    font = ImageFont.load_default(22)
    labels = [" ".join(_sentence(chance, 1)[0].split()[: chance.randint(2, 8)]) for _ in range(_LINES)]
    for number, label in enumerate(labels):
        line = Image.new("L", (round(font.getlength(label)) + 12, 32), chance.randint(225, 255))
        ImageDraw.Draw(line).text((6, 2), label, chance.randint(0, 70), font)
        line.save(folder / f"lines/{number:03}.png")
    write("lines.tsv", [f"lines/{number:03}.png\t{label}" for number, label in enumerate(labels)])

    reviews = [{"text": story["completion"].strip(), "stars": chance.randint(1, 5)} for story in stories[:_REVIEWS]]
    write("reviews.jsonl", list(map(json.dumps, reviews)))


def _sentence(chance: Random, clauses: int) -> tuple[str, str]:
    phrases = []
    for _ in range(clauses):
        phrases += [("and", "y"), *(chance.choice(choices) for choices in (_WHO, _DOES, _WHAT, _WHERE))]
    english, spanish = (" ".join(filter(None, side)) for side in zip(*phrases[1:], strict=True))
    return english, spanish


def _story(chance: Random) -> dict[str, str]:
    def told(sentences: int) -> str:
        return " ".join(f"{_sentence(chance, chance.randint(1, 2))[0].capitalize()}." for _ in range(sentences))

    length = min(1 + int(chance.lognormvariate(1.4, 0.9)), 26)
    return {"prompt": f"Go on with this story: {told(1)}", "completion": f" {told(length)}"}


def _landscape(chance: Random) -> tuple[Image.Image, str]:
    ratio = chance.choice(_RATIOS) * chance.uniform(0.95, 1.05)
    width, height = size = round(360 * ratio**0.5), round(360 / ratio**0.5)
    hour = chance.choice(list(_HOURS))
    upper, lower, sun, land = (Image.new("RGB", size, colour) for colour in _HOURS[hour])
    photo = Image.composite(lower, upper, Image.linear_gradient("L").resize(size))

    def stencil() -> tuple[Image.Image, ImageDraw.ImageDraw]:
        mask = Image.new("L", size)
        return mask, ImageDraw.Draw(mask)

    mask, pen = stencil()
    pen.circle((width * chance.uniform(0.2, 0.8), height * chance.uniform(0.2, 0.45)), chance.randint(20, 36), 255)
    photo.paste(sun, mask=mask)
    name, peaks, steepness = chance.choice([("Mountains", 7, 0.13), ("Low hills", 4, 0.05), ("Crags", 12, 0.08)])
    for level in (0.55, 0.7, 0.85):
        ridge = [(width * at / peaks, height * (level + chance.uniform(-1, 1) * steepness)) for at in range(peaks + 1)]
        mask, pen = stencil()
        pen.polygon([(0, height), *ridge, (width, height)], round(255 * level**2))
        photo.paste(land, mask=mask)
    return photo, f"{name} {hour}"
