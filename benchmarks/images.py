"""Photos in aspect buckets and OCR lines: what plans lose, and how fast files become batches."""

import io
import subprocess
import sys
import time
from functools import partial

import numpy as np
from PIL import Image, ImageOps

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from benchmarks.large_inputs import large_baseline_jpegs, linked_folder
from snugbatch.fields.line_reader import LineScale
from snugbatch.planning.shapes import crop_fractions


def delivered(plan):
    batches = (plan.batch(step, rank=rank) for step in range(len(plan)) for rank in range(plan.world_size))
    return np.concatenate([batch.indices for batch in batches])


def lost_and_repeated(plan, samples):
    times = np.bincount(delivered(plan), minlength=samples)
    return int((times == 0).sum()), int((times - 1).clip(0).sum())


def fixed_shapes(resolution):
    """A list such as trainers ship: the largest shape for each short side, in both orientations, out to 4:1."""
    wide = [(resolution**2 // short // 64 * 64, short) for short in range(resolution, resolution // 2 - 1, -64)]
    return [shape for width, height in wide for shape in {(width, height): 0, (height, width): 0}]


def buckets():
    imagenet = np.load(data("lengths/imagenet_val_sizes.npy"))
    spread = np.column_stack([1000 * np.exp(np.random.default_rng(0).normal(0, 0.5, 2000)), np.full(2000, 1000)])
    table = Table(["sizes", "method", "dropped", "repeated", "steps", "mean crop", "mean area"])
    strategy = sb.AspectBuckets(1024, 32)
    for name, sizes, ranks in [
        ("ImageNet, first 2,000", imagenet[:2000], 1),
        ("the same on 8 ranks", imagenet[:2000], 8),
        ("ImageNet, all 50,000", imagenet, 1),
        ("2,000 log-normal ratios, σ = 0.5", spread.astype(int), 1),
    ]:

        def quality(shapes, sizes=sizes):
            return f"{crop_fractions(sizes, shapes).mean():.1%}", f"{shapes.prod(axis=1).mean() / 1024**2:.2f}"

        plan = sb.plan(sizes, strategy, world_size=ranks)
        agree(np.array_equal(plan.sample_shapes, sb.plan(sizes, strategy, seed=1).sample_shapes), "the shapes")
        lost, repeated = lost_and_repeated(plan, len(sizes))
        table.add(name, "snugbatch", str(lost), str(repeated), f"{len(plan):,}", *quality(plan.sample_shapes))

        shapes = sb.plan(sizes, sb.AspectBuckets(1024, 32, shapes=fixed_shapes(1024))).sample_shapes
        steps = int((np.unique(shapes, axis=0, return_counts=True)[1] // (32 * ranks)).sum())
        dropped = len(sizes) - steps * 32 * ranks
        table.add("", "fixed list, full steps only", f"{dropped:,}", "0", f"{steps:,}", *quality(shapes))
    return table


def plain_photo_batch(paths, shape):
    pixels = np.empty((len(paths), 3, shape[1], shape[0]), np.float32)
    for planes, path in zip(pixels, paths, strict=True):
        image = Image.open(path)
        ImageOps.exif_transpose(image, in_place=True)
        np.divide(np.asarray(ImageOps.fit(image, shape)).transpose(2, 0, 1), np.float32(127.5), out=planes)
        planes -= 1
    return pixels


def photos():
    table = Table(["resolution", "snugbatch, photos/s", "full decode, photos/s", "ratio", "lowest PSNR"])
    with scratch(0.1) as folder:
        images = sb.Images.build(linked_folder(folder / "photos", large_baseline_jpegs(), 6), folder / "store", jobs=1)
        for resolution in (512, 1024):
            loader = sb.Loader(images, sb.AspectBuckets(resolution, 2), shuffle=False, workers=0)
            batches = [loader.plan.batch(step) for step in range(len(loader))]
            work = [([images.root / images[i]["path"] for i in batch.indices], batch.shape) for batch in batches]
            runners = {
                "ours": lambda loader=loader: [batch["pixel_values"] for batch in loader],
                "plain": lambda work=work: [plain_photo_batch(*each) for each in work],
            }
            pairs = zip(runners["ours"](), runners["plain"](), strict=True)
            psnr = 10 * np.log10(4 / max(((ours - plain) ** 2).mean(axis=(1, 2, 3)).max() for ours, plain in pairs))
            seconds = race(runners, rounds=5)
            rates = (f"{len(images) / seconds[name]:.1f}" for name in runners)
            ratio = f"{seconds['plain'] / seconds['ours']:.1f}"
            table.add(str(resolution), *rates, ratio, f"{psnr:.1f} dB")
    return table


def photo_workers():
    table = Table(["resolution", "one worker, photos/s", "two workers, photos/s", "ratio"])
    with scratch(0.1) as folder:
        source = linked_folder(folder / "photos", large_baseline_jpegs(), 48)
        images = sb.Images.build(source, folder / "store", jobs=1)
        for resolution in (512, 1024):

            def epoch(workers, resolution=resolution):
                loader = sb.Loader(images, sb.AspectBuckets(resolution, 2), workers=workers)
                return [batch["pixel_values"][:, :, ::64, ::64].tolist() for batch in loader]

            agree(epoch(1) == epoch(2), "the batches of one worker and of two")
            seconds = race({"one": lambda: epoch(1), "two": lambda: epoch(2)}, rounds=5, clock=time.perf_counter)
            rates = (f"{len(images) / each:.1f}" for each in seconds.values())
            table.add(str(resolution), *rates, f"{seconds['one'] / seconds['two']:.2f}")
    return table


def build_alone(folder, store, *, quick):
    """CPU seconds and peak megabytes of one build, in a process of its own."""
    script = (
        "import re, sys, time; import snugbatch.building.build, snugbatch.dialects.photos\n"
        "from snugbatch import Images\n"
        f"start = time.process_time(); Images.build(sys.argv[1], sys.argv[2], quick={quick}, jobs=1)\n"
        "print(time.process_time() - start, re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    output = subprocess.run([sys.executable, "-c", script, folder, store], stdout=subprocess.PIPE, check=True).stdout
    seconds, kilobytes = map(float, output.split())
    return seconds, kilobytes / 1024


def quick_build():
    table = Table(["20,000 JPEGs", "build", "seconds", "full ÷ this", "peak memory"])
    with scratch(0.3) as folder:
        small = linked_folder(folder / "small", sorted(data("photos").glob("*.jpg")), 20_000)
        large = linked_folder(folder / "large", large_baseline_jpegs(), 20_000)
        full = build_alone(small, folder / "full", quick=False)
        quick = build_alone(small, folder / "quick", quick=True)
        quick_large = build_alone(large, folder / "quick-large", quick=True)
        agree(list(sb.Images(folder / "full")) == list(sb.Images(folder / "quick")), "the samples of the two builds")
    table.add("COCO, 0.3 megapixels", "full", f"{full[0]:.1f}", "1", f"{full[1]:.0f} MB")
    table.add("the same", "quick", f"{quick[0]:.1f}", f"{full[0] / quick[0]:.1f}", f"{quick[1]:.0f} MB")
    table.add("8 to 9 megapixels", "quick", f"{quick_large[0]:.1f}", "", f"{quick_large[1]:.0f} MB")
    return table


def plain_line_batch(contents, widths, padded_width):
    images = np.ones((len(contents), 3, 32, padded_width), np.float32)
    for planes, content, width in zip(images, contents, widths, strict=True):
        image = Image.open(io.BytesIO(content)).convert("RGB").resize((width, 32), Image.Resampling.LANCZOS)
        np.divide(np.asarray(image).transpose(2, 0, 1), np.float32(255), out=planes[:, :, :width])
    return images


def line_epoch(store, strategy):
    return sum(len(batch["images"]) for batch in sb.Loader(sb.Lines(store), strategy, workers=0))


def lines():
    table = Table(["batches", "snugbatch, lines/s", "decoding each file, lines/s", "ratio"])
    with scratch(0.1) as folder:
        store = sb.Lines.build(data("ocr/labels.txt"), folder / "store", max_width=512, jobs=1)
        contents = [(data("ocr") / line["path"]).read_bytes() for line in store]
        for name, same_size in [("32 of near widths", False), ("32 of one width", True)]:
            strategy = sb.Padded(batch_size=32, same_size=same_size)
            loader = sb.Loader(store, strategy, workers=0)
            batches = [loader.plan.batch(step) for step in range(len(loader))]
            work = [([contents[i] for i in b.indices], store.sizes()[b.indices].tolist(), b.shape[0]) for b in batches]
            for batch, each in zip(loader, work, strict=True):
                agree(np.array_equal(batch["images"], plain_line_batch(*each)), "the pixels")
            runners = {
                "ours": partial(line_epoch, store.path, strategy),
                "plain": lambda work=work: sum(len(plain_line_batch(*each)) for each in work),
            }
            seconds = race(runners, rounds=5)
            rates = (f"{len(store) / seconds[name]:,.0f}" for name in runners)
            table.add(name, *rates, f"{seconds['plain'] / seconds['ours']:.0f}")
    return table


def line_padding():
    table = Table(["widths", "method", "dropped", "steps", "padding"])
    scale = LineScale(height=32, min_width=32, max_width=2048, multiple_of=10)
    for name, file in [("IAM", "iam"), ("Archiscribe", "archiscribe")]:
        widths = np.array([scale.width(*size) for size in np.load(data(f"lengths/{file}_line_sizes.npy")).tolist()])
        for label, option in [("slack=0", {"slack": 0}), ("same_size=True", {"same_size": True})]:
            plan = sb.plan(widths, sb.Padded(batch_size=32, **option))
            lost, _ = lost_and_repeated(plan, len(widths))
            table.add(name, f"`{label}`", str(lost), str(len(plan)), f"{1 - plan.stats.fill:.2%}")
        steps = int((np.bincount(widths) // 32).sum())
        table.add(name, "one width, full batches only", f"{len(widths) - 32 * steps:,}", str(steps), "0.00%")
    return table


if __name__ == "__main__":
    run(
        {
            "buckets": buckets,
            "photos": photos,
            "photo-workers": photo_workers,
            "quick-build": quick_build,
            "lines": lines,
            "line-padding": line_padding,
        }
    )
