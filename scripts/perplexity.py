"""Measures a model's perplexity on a text file, as it is stored, with FP8 weights or an FP8 cache, and in int4.

python scripts/perplexity.py MODEL TEXT_FILE
"""

import argparse
import math
import tempfile
from pathlib import Path

from meshserve import LLM, SamplingParams
from meshserve.serving.cli.conversion import convert
from meshserve.serving.config.engine import EngineConfig

WINDOW = 512


def perplexity(model: str, text: str, **arguments: str) -> tuple[float, int]:
    with LLM(model, **arguments) as llm:
        token_ids = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)
        prompts = [{"prompt_token_ids": token_ids[i : i + WINDOW]} for i in range(0, len(token_ids), WINDOW)]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        entry[token].logprob
        for result in results
        for token, entry in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        if entry
    ]
    return math.exp(-sum(logprobs) / len(logprobs)), len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text_file", type=Path)
    arguments = parser.parse_args()
    text = arguments.text_file.read_text(encoding="utf-8-sig")
    plain, tokens = perplexity(arguments.model, text)
    print(f"{tokens:,} tokens in windows of {WINDOW}: {plain:.3f} as stored")
    for setting in ("quantization", "kv_cache_dtype"):
        fp8, _ = perplexity(arguments.model, text, **{setting: "fp8"})
        print(f"{setting}=fp8: {fp8:.3f} ({fp8 / plain - 1:+.2%})")
    with tempfile.TemporaryDirectory() as folder:
        convert(EngineConfig(model=arguments.model), Path(folder, "int4"), overwrite=False, quantize="int4")
        int4, _ = perplexity(f"{folder}/int4", text)
    print(f"convert --quantize int4: {int4:.3f} ({int4 / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
