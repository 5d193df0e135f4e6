"""Running built decoders in ONNX Runtime and GenAI, beside transformers."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from olive_ext.formats.derive import subgraphs

PROMPT, STEPS = 11, 9


def session(path, provider="CPUExecutionProvider"):
    path = Path(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    file = path / "model.onnx" if path.is_dir() else path
    options.enable_mem_pattern = False
    settings = {} if provider == "CPUExecutionProvider" else {"device_id": 0}
    opened = onnxruntime.InferenceSession(str(file), options, [(provider, settings)], enable_fallback=0)
    assert opened.get_providers()[0] == provider
    return opened


def graph_of(path):
    path = Path(path)
    return onnx.load(path / "model.onnx" if path.is_dir() else path, load_external_data=False).graph


def nodes(path, op_type=None):
    return [n for graph in subgraphs(graph_of(path)) for n in graph.node if op_type in (None, n.op_type)]


def operators(path):
    return Counter(node.op_type for node in nodes(path))


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def weight_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.data"))


def tokens(vocab=300, batch=2, length=PROMPT + STEPS):
    return np.random.default_rng(0).integers(3, vocab, (batch, length))


class Stepper:
    """Feeds a decoder step by step. With `buffer`, the cache and the mask keep that size, as on DirectML."""

    def __init__(self, path, batch, buffer=0):
        self.session, self.buffer, self.seen = session(path), buffer, np.zeros((batch, 0), np.int64)
        self.inputs = {value.name: value for value in self.session.get_inputs()}
        self.cache = {
            name: np.zeros(
                (batch, *(size if isinstance(size, int) else buffer for size in v.shape[1:])),
                np.float16 if "16" in v.type else np.float32,
            )
            for name, v in self.inputs.items()
            if name.startswith("past")
        }

    def feed(self, ids, mask=None):
        first = not self.seen.size
        self.seen = np.concatenate([self.seen, np.ones_like(ids) if mask is None else mask], 1)
        feed = {
            "input_ids": ids,
            "attention_mask": np.pad(self.seen, ((0, 0), (0, max(self.buffer - self.seen.shape[1], 0)))),
            "position_ids": np.maximum(self.seen.cumsum(1) - 1, 0)[:, -ids.shape[1] :],
            "use_cache_branch": np.array([not first]),
        }
        feed = {
            n: v.astype(np.int32) if "int32" in self.inputs[n].type else v for n, v in feed.items() if n in self.inputs
        }
        return feed | self.cache

    def step(self, ids, mask=None):
        names = [value.name for value in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, self.feed(ids, mask)), strict=True))
        self.cache = {name: results[name.replace("past_key_values", "present")] for name in self.cache}
        return results["logits"].astype(np.float32)


def pieces(ids):
    return [ids[:, :PROMPT], *np.split(ids[:, PROMPT:], ids.shape[1] - PROMPT, axis=1)]


def onnx_logits(path, ids, buffer=0):
    """The logits after the prompt, and after each further token with the cache."""
    stepper = Stepper(path, len(ids), buffer)
    return np.stack([stepper.step(piece)[:, -1] for piece in pieces(ids)], 1)


def torch_logits(model, ids):
    cache, found, end = None, [], 0
    with torch.no_grad():
        model(torch.ones(1, 1, dtype=torch.int64))  # dynamic RoPE remembers the longest sequence until a short one
        for piece in pieces(ids):
            end += piece.shape[1]
            given = ids[:, :end] if cache is None else piece  # transformers 4 makes no cache for Granite 4
            result = model(torch.from_numpy(given), past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            found.append(result.logits[:, -1].numpy())
    return np.stack(found, 1)


def error(found, expected):
    """The largest difference, as a share of the largest expected value."""
    assert found.shape == expected.shape
    assert np.isfinite(found).all()
    return np.abs(found - expected).max() / np.abs(expected).max()


def logit_error(path, model, buffer=0, vocab=300):
    ids = tokens(vocab, batch=1 if buffer else 2)
    return error(onnx_logits(path, ids, buffer), torch_logits(model, ids))


def genai_tokens(folder, prompt, count):
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.clear_providers()
    model = genai.Model(config)
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + count, do_sample=False)
    generator = genai.Generator(model, params)
    generator.append_tokens(list(map(int, prompt)))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()[len(prompt) :]


def genai_encode(folder, text):
    import onnxruntime_genai as genai

    tokenizer = genai.Tokenizer(genai.Model(str(folder)))
    tokenizer.update_options(add_special_tokens="true")
    return tokenizer.encode(text).tolist()


def torch_tokens(model, prompt, count):
    """Greedy decoding up to an end token, which is left out."""
    ids = torch.tensor([list(prompt)])
    model(ids[:, :1])  # as above
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return without_end(found[0, len(prompt) :].tolist())


def without_end(ids, end=2):
    return ids[: ids.index(end)] if end in ids else ids
