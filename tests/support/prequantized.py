"""Checkpoints that come quantized, made from the formats' definitions."""

import numpy as np
import torch
from safetensors.torch import save_file


def words(codes, bits, order=None):
    """Codes packed along the last axis into 32-bit words."""
    groups = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32)
    groups = groups[..., order] if order else groups
    packed = (groups << (bits * np.arange(32 // bits, dtype=np.uint32))).sum(-1, dtype=np.uint32)
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def save_quantized(made, settings, encode):
    """Replaces each projection but the first by `encode`'s tensors, and gives the model the weights that they mean."""
    tensors = {name: tensor.clone() for name, tensor in made.model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")][1:]:
        parts, meaning = encode(tensors.pop(name).numpy())
        made.model.get_parameter(name).data = torch.as_tensor(meaning, dtype=torch.float32)
        tensors |= {name.replace("weight", part): tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, made.path / "model.safetensors")
    made.edit_config(quantization_config=settings)


def save_packed(made, bits, group_size, *, symmetric, shuffled=False):
    """As compressed-tensors stores signed integers: raised by half their range, with zeros packed down the columns."""
    rng, half = np.random.default_rng(0), 2 ** (bits - 1)

    def encode(weight):
        groups = np.arange(weight.shape[1]) // (group_size or weight.shape[1])
        groups = rng.permutation(groups) if shuffled else groups
        shape = (len(weight), groups.max() + 1)
        zeros = np.zeros(shape, int) if symmetric else rng.integers(-2, 2, shape)
        scales = (rng.uniform(0.5, 1, shape) / 2**bits).astype(np.float16)
        codes = np.clip(np.rint(weight / scales[:, groups]) + zeros[:, groups], -half, half - 1)
        parts = {"weight_packed": words(codes + half, bits), "weight_scale": torch.from_numpy(scales)}
        parts |= {} if symmetric else {"weight_zero_point": words(zeros.T + half, bits).T}
        parts |= {"weight_g_idx": torch.from_numpy(groups.astype(np.int32))} if shuffled else {}
        return parts | {"weight_shape": torch.tensor(weight.shape)}, (codes - zeros[:, groups]) * scales[:, groups]

    scheme = {"type": "int", "num_bits": bits, "group_size": group_size, "symmetric": symmetric}
    groups = {
        "group_0": {"targets": ["Linear"], "weights": scheme | {"strategy": "group" if group_size else "channel"}}
    }
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    save_quantized(made, settings, encode)


def save_grouped(made, settings, *, biases=False):
    """As GPTQ or AWQ store it."""
    rng, bits = np.random.default_rng(0), settings["bits"]

    def encode(weight):
        (outputs, inputs), size = weight.shape, settings["group_size"]
        groups = np.arange(inputs) // (size if size > 0 else inputs)
        groups = rng.permutation(groups) if settings.get("desc_act") else groups
        shape = (groups.max() + 1, outputs)
        zeros = 2 ** (bits - 1) + rng.integers(-1, 2, shape)
        scales = (rng.uniform(0.5, 1, shape) / 2**bits).astype(np.float16)
        codes = np.clip(np.rint(weight.T / scales[groups]) + zeros[groups], 0, 2**bits - 1)
        if settings["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes, bits, order), "qzeros": words(zeros, bits, order)}
        else:
            stored = zeros - ("checkpoint_format" not in settings)
            parts = {"qweight": words(codes.T, bits).T, "qzeros": words(stored, bits)}
            parts["g_idx"] = torch.from_numpy(groups.astype(np.int32))
            parts |= {"bias": torch.zeros(outputs)} if biases else {}
        return parts | {"scales": torch.from_numpy(scales)}, ((codes - zeros[groups]) * scales[groups]).T.copy()

    save_quantized(made, settings, encode)
