"""Small random checkpoints, made and run by transformers."""

import json
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = [
    "The quick brown fox jumps over the lazy dog, twice: 12 times 34.",
    "Streaming weights keeps memory flat. Größe spielt keine Rolle. 模型很大。",
]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@dataclass
class Made:
    path: Path
    model: torch.nn.Module

    def edit_config(self, name="config.json", drop=(), **changes):
        config = json.loads((self.path / name).read_text()) | changes
        (self.path / name).write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))

    def edit_tensors(self, change):
        tensors = {name: tensor.clone() for name, tensor in load_file(self.path / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, self.path / "model.safetensors", {"format": "pt"})

    def reload(self):
        self.model = load(self.path)
        return self


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", dtype=torch.float32)


def save_tokenizer(path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<pad>"
    )
    fast.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    fast.save_pretrained(path)


def randomize(model, seed=0):
    """Weights large enough for a wrong RoPE or cap to show, with norms and biases that are not trivial."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        scalars = [pair for pair in model.named_buffers() if pair[0].endswith(("layer_scalar", "expert_bias"))]
        for name, parameter in (*model.named_parameters(), *scalars):
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith(("A_log", "dt_bias", "sinks")):  # which transformers draws without our seed
                parameter.copy_(noise - 1)
            elif name.endswith("gate_up_proj_bias"):  # so that gpt-oss clips some
                parameter.copy_(4 * noise)
            elif parameter.ndim == 1:
                parameter.add_(0.25 * noise)
                if "k_norm" in name and model.config.model_type.startswith("gemma4"):  # which has no other scale
                    parameter.mul_(1.5 / len(parameter) ** 0.5)
            else:
                parameter.copy_(noise * (1.5 if "q_proj" in name else 1) / parameter.shape[-1] ** 0.5)
    return model.eval()


def has_runtime(version):
    return Version(onnxruntime.__version__) >= Version(version)


def skip_if_unknown(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type.startswith(("lfm2", "qwen3_5")) and not has_runtime("1.26"):
        pytest.skip("this ONNX Runtime has no recurrent operators")


def make(path, model_type, dtype=torch.float32, seed=0, save=None, **settings):
    skip_if_unknown(model_type)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | settings)))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)
    model.to(dtype).save_pretrained(path, **(save or {}))
    save_tokenizer(path)
    return Made(Path(path), load(path))


def from_hub(repo, *patterns):
    """A real model's folder. The test is skipped where the Hub cannot be reached."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", *patterns]))
    except Exception as error:
        pytest.skip(f"{repo} is not available: {type(error).__name__}")
