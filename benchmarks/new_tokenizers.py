"""One round of tokenizers 1.0 for `benchmarks.bpe`. It needs a process to itself, as transformers installs 0.23."""

import sys
import time
from pathlib import Path

import numpy as np
import tokenizers


def main(tokenizer_path: str, text_path: str, way: str, ids_path: str) -> None:
    if not tokenizers.__version__.startswith("1."):
        sys.exit(f"This is tokenizers {tokenizers.__version__}, not 1.")
    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path).compile()
    text = Path(text_path).read_bytes().decode()
    lines = [line for line in text.split("\n") if line.strip()]
    start = time.process_time()
    encodings = tokenizer.encode_batch(lines) if way == "lines" else [tokenizer.encode(text)]
    print(time.process_time() - start)
    np.save(ids_path, np.concatenate([encoding.ids for encoding in encodings]))


if __name__ == "__main__":
    main(*sys.argv[1:])
