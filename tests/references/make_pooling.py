"""Writes the float32 outputs of sentence-transformers and transformers for `tests/tiny_pooling.py` and real models.

From the repository's root, in an environment with sentence-transformers and ml_dtypes:

    python -m tests.references.make_pooling
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tiny_pooling import POOLING_MODELS, QUERY, TEXTS, write_pooling_model

REAL_MODELS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def embeddings(model):
    embedder = SentenceTransformer(model, device="cpu")
    outputs = {"embed": embedder.encode(TEXTS, batch_size=1)}
    if embedder.prompts.get("query"):
        outputs["embed_query"] = embedder.encode(TEXTS, batch_size=1, prompt_name="query")
    return outputs


def scores(model):
    return {"score": CrossEncoder(model, device="cpu").predict([(QUERY, text) for text in TEXTS], batch_size=1)}


def classes(model):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
    with torch.no_grad():
        return {"classify": torch.cat([classifier(**each).logits.softmax(-1) for each in inputs]).numpy()}


def outputs_of(name, model):
    run = classes if "classifier" in name else scores if "rerank" in name or "marco" in name else embeddings
    # A real embedding's first numbers say enough.
    kept = slice(32 if name in REAL_MODELS else None)
    return {key: np.c_[values][:, kept].astype(float).round(6).tolist() for key, values in run(str(model)).items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        models = {name: write_pooling_model(name, Path(folder, name)) for name in POOLING_MODELS}
        references = {name: outputs_of(name, models.get(name, name)) for name in (*POOLING_MODELS, *REAL_MODELS)}
    Path(__file__).with_name("pooling.json").write_text(json.dumps(references, separators=(",", ":")) + "\n")
