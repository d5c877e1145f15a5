from tests.images.pictures import scene, write_files


def prepare(folder):
    sizes = [(160, 120), (120, 160), (128, 128)]
    write_files(folder / "photos", {f"colours_{number}.jpg": scene(*sizes[number % 3], number) for number in range(7)})
    write_files(folder / "masked", {"a fox.jpg": scene(64, 48), "a fox-masklabel.png": scene(64, 48).convert("L")})
