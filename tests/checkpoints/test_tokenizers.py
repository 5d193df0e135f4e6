"""A build proves its tokenizer and template, and finds every end token."""

import codecs
import json
from pathlib import Path

import onnxruntime_genai as genai
import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from olive_ext.errors import OliveExtError
from olive_ext.runtime import Model
from olive_ext.runtime.literal import LiteralEncoder
from support import decoding
from support.workflows import CONVERT, OPTIMIZE, build

TEMPLATE = "chat_template.jinja"


def add_tokens(folder, *tokens):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": {"vocab": 3}}', "tokenizer.json cannot be read"),
        (TEMPLATE, "Größe".encode("cp1252"), "jinja is not Unicode"),
        (TEMPLATE, b"{% for m in messages %}", "mistake in line 1"),
        (TEMPLATE, b"{{ messages[0].content + 1 }}", "Mend or remove the template"),
        (TEMPLATE, b"{{ message }}", "gives no text"),
    ],
)
def test_what_could_not_generate_is_refused(own_llama, name, content, message):
    (own_llama.path / name).write_bytes(content)
    with pytest.raises(OliveExtError, match=message):
        build(own_llama.path, CONVERT)
    assert not Path("out").exists()


def test_tokens_past_the_vocabulary(own_llama):
    add_tokens(own_llama.path, *(AddedToken(f"<image{index}>", special=True) for index in range(40)))
    assert Model(build(own_llama.path, CONVERT)).generate("a", max_tokens=1).tokens
    (own_llama.path / TEMPLATE).write_text("<image39>{{ messages[0].content }}")
    with pytest.raises(OliveExtError, match=r"vocab_size.*<image39>"):
        build(own_llama.path, CONVERT)
    (own_llama.path / TEMPLATE).unlink()
    add_tokens(own_llama.path, "word")
    with pytest.raises(OliveExtError, match=r"vocab_size.*'word'"):
        build(own_llama.path, CONVERT)


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_files_saved_on_windows(own_llama, kind):
    source = own_llama.path if kind == "checkpoint" else build(own_llama.path, CONVERT, output="exported")
    (source / TEMPLATE).write_bytes(b"{% for m in messages %}Say\r\n{{ m.content }}\r\n{% endfor %}")
    for name in (TEMPLATE, "tokenizer.json", "tokenizer_config.json"):
        (source / name).write_bytes(codecs.BOM_UTF8 + (source / name).read_bytes())
    folder = build(source, CONVERT if kind == "checkpoint" else OPTIMIZE)
    messages = [{"role": "user", "content": "fox"}]
    assert genai.Tokenizer(genai.Model(str(folder))).apply_chat_template(json.dumps(messages)) == "Say\nfox\n"
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert Model(folder).tokenizer.encode_chat(messages) == theirs("Say\nfox\n").input_ids


@pytest.mark.parametrize("place", ["template", "between turns", "tokenizer_config.json", "special_tokens_map.json"])
def test_an_end_token_stops_both_runtimes_wherever_it_is_declared(own_llama, place):
    prompt = [5, 6, 7]
    usual = decoding.torch_tokens(own_llama.model, prompt, 8)
    tokenizer = add_tokens(own_llama.path)
    end = next(token for token in usual[1:] if token != usual[0] and 2 < token < tokenizer.get_vocab_size())
    name = tokenizer.id_to_token(end)
    add_tokens(own_llama.path, AddedToken(name, special=True))
    if place.endswith(".json"):
        (own_llama.path / place).write_text(json.dumps({"eos_token": {"content": name}}))
    else:
        when = "true" if place == "template" else "not loop.last"
        closing = f"{{% if {when} %}} {{{{ {json.dumps(name)} }}}}{{% endif %}}"
        (own_llama.path / TEMPLATE).write_text("{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}")
    folder, expected = build(own_llama.path, CONVERT), usual[: usual.index(end)]
    answer = Model(folder).generate(prompt, max_tokens=8)
    assert answer.finish_reason == "end" and decoding.without_end(list(answer.tokens), end) == expected
    assert decoding.genai_tokens(folder, prompt, 8) in (expected, [*expected, end])
    assert end in transformers.GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.mark.parametrize("kind", ["prepend", "normalized", "first", "always", "unigram"])
def test_a_spelled_token_is_encoded_as_if_it_were_not_special(kind):
    def made(*specials):
        pieces = ["<s>", "[U]", *"▁<>sab"]
        scored = [(piece if piece in specials or len(piece) == 1 else piece + "!", -1.0) for piece in pieces]
        ids = {piece: number for number, (piece, _) in enumerate(scored)}
        tokenizer = tokenizers.Tokenizer(models.Unigram(scored, 1) if kind == "unigram" else models.BPE(ids, []))
        if kind in ("prepend", "normalized"):
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if kind == "first" else "always")
        tokenizer.add_special_tokens([AddedToken(name, normalized=kind == "normalized") for name in specials])
        return tokenizer

    found = LiteralEncoder(made("<s>", "[U]")).encode("[U]a <bbbbs>b<bbbbs> a [U] b", "bbbb")
    assert found == made("[U]").encode("[U]a <s>b<s> a [U] b").ids
