from tests.images.pictures import scene, write_files


def prepare(folder):
    labels = ["Hà Nội", "Việt Nam", "Huế"]
    images = {f"img/{number}.png": scene(60 + 20 * number, 32, number) for number in range(10)}
    lines = [f"{name}\t{labels[number % 3]}\n" for number, name in enumerate(images)]
    write_files(folder / "ocr", {**images, "train.txt": "".join(lines[:8]), "validation.txt": "".join(lines[8:])})
