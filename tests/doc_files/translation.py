import h5py

from tests.pairs.corpus import codes, every_piece, frames, segmenter, sentences, write


def prepare(folder):
    (folder / "sltunet").mkdir()
    write(folder / "sltunet/codes.bpe", codes().encode())
    write(folder / "sltunet/vocab.txt", ["<aug>", *every_piece()])
    segment = segmenter().process_line
    for name, count in [("train", 24), ("dev", 6)]:
        glosses, german = sentences(count, 1, longest=3), sentences(count, 2)
        write(folder / f"{name}.gloss", glosses)
        write(folder / f"{name}.de", german)
        source = (f"{i if i % 3 else '-1 <aug>'} {segment(line)}" for i, line in enumerate(glosses))
        write(folder / f"sltunet/{name}.src", source)
        write(folder / f"sltunet/{name}.tgt", map(segment, german))
        videos = {str(i): frames(40 + i) for i in range(count)}
        variants = {f"{key}_{k}": values[k:] for key, values in videos.items() for k in range(3)}
        for path, features in [(f"{name}.h5", videos), (f"sltunet/{name}.h5", variants if name == "train" else videos)]:
            with h5py.File(folder / path, "w") as file:
                file.update(features)
