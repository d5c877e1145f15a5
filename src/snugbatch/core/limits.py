"""The stated limits. Each lies well above real data, so that what passes one can be refused before it fills memory."""

# One line, paragraph, JSON value, table row or file read whole, after decompression.
MAX_RECORD_BYTES = 128 << 20

# A file with more undecodable lines than this, if they are also over this share of those around them, is not damaged
# but in another encoding.
MAX_UNDECODABLE_LINES = 1000
MAX_UNDECODABLE_SHARE = 0.01

# The same for rows of CSV or TSV that do not fit their header.
MAX_BAD_ROWS = 10_000
MAX_BAD_ROW_SHARE = 0.1

# Arrays and objects inside one another.
MAX_JSON_DEPTH = 100

# Width times height, and either of the two. Pillow itself refuses a little above the first.
MAX_IMAGE_PIXELS = 175_000_000
MAX_IMAGE_SIDE = 1_000_000

# A line of text at training size, in pixels.
MAX_LINE_WIDTH = 65_536
# A clip of sound: its samples at the training rate (35 minutes at 16 kHz), and those of all its file's channels.
MAX_CLIP_SAMPLES = 1 << 25
MAX_DECODED_SAMPLES = 1 << 28
MAX_SAMPLE_RATE = 1_000_000

# A tokenizer's file, and all its tokens spelled out end to end.
MAX_TOKENIZER_BYTES = 128 << 20

# A tokenizer's highest id plus one.
MAX_VOCAB_SIZE = 2_000_000


def mebibytes(limit: int) -> str:
    """A limit in bytes as messages give it, such as "128 MiB"."""
    return f"{limit / (1 << 20):g} MiB"
