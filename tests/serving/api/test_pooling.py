"""Embeddings, scores and classes over HTTP and gRPC, from real servers."""

import contextlib
import json

import numpy as np
import openai
import pytest

from meshserve import Client, PoolingParams
from tests.model.test_pooling import REFERENCES
from tests.servers import Server, fetch, wait_until_idle
from tests.tiny_pooling import MAX_LENGTH, QUERY, TEXTS

EMBEDDINGS = np.array(REFERENCES["bert_embedder"]["embed"])
SCORES = np.array(REFERENCES["bert_reranker"]["score"])[:, 0]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def servers(tiny_model):
    with contextlib.ExitStack() as stack:
        started = {kind: stack.enter_context(Server(tiny_model(f"bert_{kind}"))) for kind in ("embedder", "reranker")}
        for server in started.values():
            server.client = stack.enter_context(Client(server.address))
            server.client.wait_until_ready(120)
        yield started


def post(server, route, **body):
    status, text = fetch(server.url + route, body)
    assert status == 200, text
    return json.loads(text)


def assert_close(given, expected):
    np.testing.assert_allclose(given, expected, atol=1e-4)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_embeddings(servers, encoding):
    with openai.OpenAI(base_url=servers["embedder"].url + "/v1", api_key="unused") as api:
        model = api.models.list().data[0].id
        whole = api.embeddings.create(model=model, input=TEXTS, extra_body=CUT, **encoding)
        short = api.embeddings.create(model=model, input=TEXTS[1], dimensions=5, **encoding)
    assert_close([each.embedding for each in whole.data], EMBEDDINGS)
    assert_close(short.data[0].embedding, EMBEDDINGS[1, :5] / np.linalg.norm(EMBEDDINGS[1, :5]))
    assert (short.usage.prompt_tokens, short.usage.total_tokens) == (16, 16)


def test_token_ids_and_an_empty_text_are_inputs(servers):
    by_text = post(servers["embedder"], "/v1/embeddings", input=["a", ""])
    assert by_text["data"] == post(servers["embedder"], "/v1/embeddings", input=[[2, 5, 3], [2, 3]])["data"]


def test_token_ids_are_cut_as_their_text_is(servers):
    by_text = post(servers["embedder"], "/v1/embeddings", input="a a a", truncate_prompt_tokens=3)
    by_ids = post(servers["embedder"], "/v1/embeddings", input=[2, 5, 5, 5, 3], truncate_prompt_tokens=3)
    assert by_text["data"] == by_ids["data"]


def test_an_embedder_scores_by_cosine_similarity(servers):
    scored = post(servers["embedder"], "/v1/score", text_1=TEXTS[0], text_2=TEXTS, **CUT)
    assert_close([each["score"] for each in scored["data"]], EMBEDDINGS @ EMBEDDINGS[0])


def test_rerank_sorts_the_documents(servers):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    ranked = post(servers["reranker"], "/v2/rerank", query=QUERY, documents=documents, top_n=4, **CUT)["results"]
    best = np.argsort(-SCORES)[:4]
    assert [(each["index"], each["document"]["text"]) for each in ranked] == [(index, TEXTS[index]) for index in best]
    assert_close([each["relevance_score"] for each in ranked], SCORES[best])


def test_classify_names_the_label_and_can_give_logits(servers):
    (entry,) = post(servers["reranker"], "/classify", input="a")["data"]
    (logits,) = servers["reranker"].client.classify("a", PoolingParams(use_activation=False))
    assert (entry["label"], entry["num_classes"]) == ("LABEL_0", 1)
    assert_close(entry["probs"], 1 / (1 + np.exp(-np.array(logits.outputs.probs))))


def test_grpc_gives_the_same(servers):
    embedded = servers["embedder"].client.embed(TEXTS, PoolingParams(**CUT))
    assert_close([result.outputs.embedding for result in embedded], EMBEDDINGS)
    assert len(embedded[3].prompt_token_ids) == MAX_LENGTH
    scored = servers["reranker"].client.score([QUERY] * len(TEXTS), TEXTS, PoolingParams(**CUT))
    assert_close([result.outputs.score for result in scored], SCORES)
    with pytest.raises(ValueError, match="does not generate text"):
        servers["embedder"].client.generate("a")
    wait_until_idle(servers["embedder"].client)


@pytest.mark.parametrize(
    ("kind", "route", "body", "message"),
    [
        ("embedder", "/v1/embeddings", {"input": TEXTS}, "input 3: the input has 302 tokens, but max_model_len is 90"),
        ("embedder", "/v1/embeddings", {"input": []}, "empty"),
        ("embedder", "/v1/embeddings", {"input": [[9999]]}, "token id 9999"),
        ("embedder", "/v1/embeddings", {"input": ["a", 1]}, "input must be a string"),
        ("embedder", "/v1/embeddings", {"input": "\ud800"}, "lone surrogate"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 24}, "dimensions must be from 1 to 23"),
        ("embedder", "/v1/embeddings", {"input": "a", "prompt_name": "title"}, "one of query, document"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "cannot hold the 2"),
        ("embedder", "/v1/embeddings", {"input": ["a"] * 20_000}, "inputs is 20,000, but the limit is 16,384"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side"),
        ("reranker", "/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction is not supp"),
        ("embedder", "/classify", {"input": "a"}, "has no classifier"),
        ("embedder", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "gives no embeddings"),
        ("reranker", "/score", {"queries": ["a", "b"], "documents": "c"}, "2 queries and 1 documents"),
        ("reranker", "/rerank", {"query": "a", "documents": []}, "documents is empty"),
    ],
)
def test_a_bad_request_is_told_why(servers, kind, route, body, message):
    status, text = fetch(servers[kind].url + route, body)
    assert status == 400
    assert message in json.loads(text)["error"]["message"]
