"""An embedding model and a chat model on one port."""

import numpy as np
import openai
import pytest
import requests

from olive_ext.runtime import Embedder
from support import embeddings
from support.servers import served
from support.workflows import run

TEXTS = ["The quick brown fox", "模型", "lazy dog " * 200]


def test_beside_a_chat_model(quantized):
    source = embeddings.make("source", "bert").path
    embeddings.write(source / "config_sentence_transformers.json", {"prompts": {"query": "The quick: "}})
    folder = run("embeddings", source)
    embedder = Embedder(folder, threads=1)
    expected = embedder.embed(TEXTS)
    with served(folder, quantized, "--name", "vectors", "--name", "chat") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def vectors(given, **more):
            return [one.embedding for one in client.embeddings.create(input=given, model="vectors", **more).data]

        assert [(card.id, card.task) for card in client.models.list()] == [("vectors", "embed"), ("chat", "generate")]
        reply = client.embeddings.create(input=TEXTS, model="vectors")  # the client asks for base64
        np.testing.assert_array_equal([one.embedding for one in reply.data], expected.vectors)
        assert (reply.usage.prompt_tokens, reply.truncated) == (sum(expected.token_counts), [2])
        np.testing.assert_array_equal(vectors(TEXTS, encoding_format="float"), expected.vectors)
        np.testing.assert_array_equal(vectors([5, 6], dimensions=4), embedder.embed([[5, 6]], dimensions=4).vectors)
        asked = vectors("fox", extra_body={"input_type": "query"})
        np.testing.assert_array_equal(asked, embedder.embed("fox", prompt_name="query").vectors)
        assert [one.index for one in client.embeddings.create(input=["a"] * 2048, model="vectors").data] == [
            *range(2048)
        ]

        assert requests.post(f"{url}/v1/completions", json={"prompt": "a"}).json()["model"] == "chat"
        for given, model, message in (
            (["a"] * 2049, "vectors", "2048"),
            ("a", "chat", "cannot make"),
            ([], "vectors", "input"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                client.embeddings.create(input=given, model=model)
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            client.completions.create(prompt="a", model="vectors")
