"""Small random embedding models in sentence-transformers' layout, and that library's vectors for them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors

from support import checkpoints

BUILD = {"type": "StreamingEmbeddingBuilder"}
_WORDS = " ".join(checkpoints.TEXT).split()
TEXTS = ["", "a", " Größe ", "a <pad> b", *(" ".join(random.Random(n).choices(_WORDS, k=n)) for n in (2, 3, 3, 9, 150))]
LIMIT = 160
"""Past the farthest distance that MPNet tells apart."""
_SIZES = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def dense(inputs, outputs, activation="Tanh", **settings):
    config = {"in_features": inputs, "out_features": outputs, "activation_function": f"torch.nn.{activation}"}
    shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if settings.get("bias", True) else {})
    shapes |= {"residual.weight": (outputs, inputs)} if settings.get("use_residual") and inputs != outputs else {}
    return "Dense", config | settings, shapes


def layer_norm(width):
    return "LayerNorm", {"dimension": width}, {"norm.weight": (width,), "norm.bias": (width,)}


NORMALIZE = "Normalize", None, None


def make(path, model_type, pooling=None, layers=(NORMALIZE,), model=transformers.AutoModel, **settings):
    path, generator = Path(path), torch.Generator().manual_seed(0)
    sizes = _SIZES | {"max_position_embeddings": LIMIT + 2, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"hidden_dim": 96} if model_type == "distilbert" else {"intermediate_size": 96}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    checkpoints.randomize(model.from_config(config)).save_pretrained(path)
    checkpoints.save_tokenizer(path)
    (path / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(path / "tokenizer.json"))
    write(path / "sentence_bert_config.json", {"max_seq_length": LIMIT})
    pooler = "Pooling", {"word_embedding_dimension": config.hidden_size, **(pooling or {})}, None
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, content, shapes) in enumerate((pooler, *layers), 1):
        folder = f"{index}_{kind}"
        modules += [{"idx": index, "name": str(index), "path": folder, "type": f"sentence_transformers.models.{kind}"}]
        if content:
            write(path / folder / "config.json", content)
        if shapes:
            tensors = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
            save_file(tensors, path / folder / "model.safetensors")
    write(path / "modules.json", modules)
    return checkpoints.Made(path, None)


def reference(path):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(path), device="cpu")


def distance(found, expected):
    """The largest error of a vector, as a share of its length."""
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


LAST_TOKEN = {"pooling_mode_lasttoken": True}
EVERY_MODE = {
    f"pooling_mode_{name}": True
    for name in ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
}
CASES = {
    "bert": {"model_type": "bert", "model": transformers.AutoModelForMaskedLM, "pooling": {"pooling_mode": "cls"}},
    "xlm-roberta": {"model_type": "xlm-roberta", "hidden_act": "gelu_new", "type_vocab_size": 1},
    "mpnet": {"model_type": "mpnet", "pad_token_id": 1},
    "distilbert": {
        "model_type": "distilbert",
        "pooling": EVERY_MODE,
        "layers": [dense(384, 48, "GELU", use_residual=True), layer_norm(48), dense(48, 32, bias=False)],
    },
    "qwen3": {"model_type": "qwen3", "pooling": LAST_TOKEN, "num_key_value_heads": 2, "head_dim": 16},
    "gemma2": {"model_type": "gemma2", "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8},
}
