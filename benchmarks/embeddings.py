"""Texts a second beside sentence-transformers, on the CPU, and the cosine between the two's vectors.

The texts are spans of a text file, of 4 to 256 words, with as many between 4 and 8 words as between 128 and 256.
sentence-transformers is timed at its default batch size and at a small one, which pads less.
"""

import random
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import arguments, row, scratch, script
from sentence_transformers import SentenceTransformer

from olive_ext.hardware.machine import physical_cores
from olive_ext.runtime import Embedder

MODELS = [f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "all-mpnet-base-v2")]
SHIPPED_TEXT = Path(__file__).parents[1] / "olive_ext" / "layerwise" / "calibration.txt"
BATCH_SIZES = (32, 8)


def mixed_texts(path: Path, count: int) -> list[str]:
    words, generator = path.read_text("utf-8").split(), random.Random(0)
    spans = ((generator.randrange(len(words) - 256), round(4 * 64 ** generator.random())) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def timed(embed: Callable[[list[str]], np.ndarray], texts: list[str], clock: Callable[[], float]) -> tuple:
    embed(texts[:8])
    started = clock()
    vectors = embed(texts)
    return len(texts) / (clock() - started), vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path, default=SHIPPED_TEXT)
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    time_of = partial(timed, texts=mixed_texts(options.text, options.count))
    time_of = partial(time_of, clock=time.process_time if options.cpu_time else time.perf_counter)
    row("model", "olive-ext", *(f"sentence-transformers, batches of {size}" for size in BATCH_SIZES), "least cosine")
    row(*["---"] * (3 + len(BATCH_SIZES)))
    for name in options.models:
        with scratch(options.work) as folder:
            line = [script("olive-ext"), "run", "embeddings", "-m", name, "-o", "out"]
            subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            embedder = Embedder(folder / "out", threads=options.threads)
            ours, found = time_of(lambda texts, embed=embedder.embed: embed(texts).vectors)
            del embedder  # Windows cannot remove a file that is mapped
        peer = SentenceTransformer(name, device="cpu")
        theirs = [time_of(partial(peer.encode, batch_size=size)) for size in BATCH_SIZES]
        cells = (f"{speed:.1f} (we are {ours / speed:.2f} times as fast)" for speed, _ in theirs)
        row(name, f"{ours:.1f}", *cells, f"{(found * theirs[0][1]).sum(axis=1).min():.5f}")


if __name__ == "__main__":
    main()
