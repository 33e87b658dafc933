"""Times meshserve and sentence-transformers on 2,000 sentences of mixed length, in float32 on the CPU.

    scripts/run python scripts/compare_embeddings.py --torch-python PATH

PATH is the interpreter of a separate environment that has sentence-transformers. It gets the fastest of several batch
sizes. The two take turns, trial by trial, and tokenizing is timed too. Keep the machine otherwise idle.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

import torch_peer

SENTENCES = 2000
BATCH_SIZES = 16, 32, 64, 128
_WORDS = "the a of river engine quietly measures seven windows because unexpectedly northern markets were open, not"


def sentences() -> list[str]:
    """Most have about 20 words, and a few over 100."""
    rng = random.Random(0)
    lengths = [min(round(rng.lognormvariate(3, 0.8)) + 1, 200) for _ in range(SENTENCES)]
    return [" ".join(rng.choices(_WORDS.split(), k=length)) + "." for length in lengths]


def seconds_of(work: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def serve_trials(model_name: str) -> None:
    """Runs in the torch environment: reads a batch size from each line of input, and prints the seconds."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(model_name, device="cpu")
    texts = sentences()
    for line in sys.stdin:
        print(seconds_of(model.encode, texts, batch_size=int(line)), flush=True)


def compare(model_name: str, ask: torch_peer.Ask, trials: int) -> None:
    from meshserve import LLM

    texts = sentences()
    with LLM(model_name, dtype="float32") as llm:
        results = llm.embed(texts, use_tqdm=False)
        batch_size = min(BATCH_SIZES, key=lambda size: float(ask(str(size))))
        turns = [(seconds_of(llm.embed, texts, use_tqdm=False), float(ask(str(batch_size)))) for _ in range(trials)]
    ours, theirs = (SENTENCES / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    print(f"{sum(len(result.prompt_token_ids) for result in results):,} tokens; the peer's batches have {batch_size}.")
    print(f"Sentences a second: meshserve {ours:.0f}, sentence-transformers {theirs:.0f}, ratio {ours / theirs:.2f}")
    print("Ratio in each trial:", ", ".join(f"{slow / fast:.2f}" for fast, slow in turns))


if __name__ == "__main__":
    torch_peer.run(__doc__, "sentence-transformers/all-MiniLM-L6-v2", compare, serve_trials)
