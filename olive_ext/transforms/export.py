"""Converts an architecture that has no builder: torch traces a weightless model, and recipes are bound afterwards."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
import transformers

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.describe import MAX_LAYERS, refuse_mismatch
from olive_ext.checkpoints.tensors import check_tensor
from olive_ext.common.process import quietly
from olive_ext.errors import OliveExtError, some
from olive_ext.graph.fold import fold_weights
from olive_ext.weights.onnx_reader import gather_weights
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import Weight
from olive_ext.weights.values import Finite, cast

_TASKS = {
    "text-generation": "AutoModelForCausalLM",
    "text-generation-with-past": "AutoModelForCausalLM",
    "feature-extraction": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
_OUTPUTS = ("logits", "start_logits", "end_logits", "last_hidden_state", "pooler_output")
# Tables that older releases of transformers saved, and that the model computes for itself.
_COMPUTED = re.compile(r".*\.(position_ids|token_type_ids|inv_freq|masked_bias|(attn|attention)\.bias)")
_OLDEST_OPSET = 18


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers, such as rotary frequencies, are in no checkpoint, and so are still computed."""

    def to_meta(_module: Any, _name: str, parameter: Any) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _weightless(checkpoint: Checkpoint) -> Any:
    settings, source = dict(checkpoint.config), checkpoint.repository.name
    model_type = settings.pop("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise OliveExtError(
            f"{source} is a '{model_type}' model, which neither olive-ext nor transformers {transformers.__version__} "
            "knows. A model's own code is never run."
        )
    config = transformers.AutoConfig.for_model(model_type, **settings)
    if config.is_encoder_decoder:
        raise OliveExtError(
            f"'{model_type}' is an encoder-decoder model. Export it with Optimum, then run the optimum_merge workflow."
        )
    if getattr(config, "num_hidden_layers", 0) > MAX_LAYERS:
        raise OliveExtError(f"The config of {source} has {config.num_hidden_layers} layers; the limit is {MAX_LAYERS}.")
    if checkpoint.task and checkpoint.task not in _TASKS:
        raise OliveExtError(f"The task '{checkpoint.task}' is not supported; these are: {', '.join(_TASKS)}.")
    config._attn_implementation = "eager"
    config.dtype = torch.float32
    named = None if checkpoint.task else getattr(transformers, (config.architectures or [""])[0], None)
    make = named or getattr(transformers, _TASKS[checkpoint.task or "feature-extraction"]).from_config
    with _parameters_on_meta():
        model = make(config)
        model.tie_weights()
    if model.main_input_name != "input_ids":
        raise OliveExtError(f"'{model_type}' takes {model.main_input_name}; only models of text are converted.")
    # A view of one number has any shape and no memory. The exporter traces it, and never looks at its value.
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            stand_in = torch.nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False)
            setattr(module, name, stand_ins.setdefault(id(parameter), (parameter, stand_in))[1])
    return model.eval()


def _bind(model: Any, checkpoint: Checkpoint, notes: list[str]) -> dict[str, Recipe]:
    """The recipe of each parameter and saved buffer, under every name that it has in the model."""
    prefix = f"{model.base_model_prefix}."

    def plain(name: str) -> str:
        name = name.removeprefix(prefix).replace("LayerNorm.gamma", "LayerNorm.weight")
        return re.sub(r"^embed_out\.", "lm_head.", name.replace("LayerNorm.beta", "LayerNorm.bias"))

    saved = {plain(name): recipe for name, recipe in checkpoint.tensors.items()}
    state = model.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    bound: dict[str, Recipe] = {}
    missing = []
    for names in aliases.values():
        found = [saved.pop(plain(name)) for name in names if plain(name) in saved]
        if found:
            check_tensor(names[0], found[0], tuple(state[names[0]].shape))
            floating = state[names[0]].is_floating_point()
            bound |= dict.fromkeys(names, cast(Finite(found[0]), np.float32) if floating else found[0])
        elif not _COMPUTED.fullmatch(names[0]):
            missing.append(names[0])
    body = {name for name, _ in model.base_model.named_children()}
    extra = [name for name in saved if not _COMPUTED.fullmatch(name)]
    if extra and any(".experts." in name for name in missing):
        raise OliveExtError(
            f"{checkpoint.repository.name} is a mixture of experts, which olive-ext cannot convert yet, because "
            "transformers rearranges their tensors as it loads them. Give an ONNX export of it to the other passes."
        )
    refuse_mismatch(missing, [name for name in extra if name.partition(".")[0] in body], checkpoint.repository.name)
    if extra:
        notes.append(f"{type(model).__name__} has no use for the other heads' tensors {some(extra)}.")
    return bound


class _Flat(torch.nn.Module):
    """The model with plain tensors for inputs and outputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config, takes = model.config, inspect.signature(model.forward).parameters
        self.generates = model.can_generate()
        batch, new, past, total = (
            torch.export.Dim(name)
            for name in ("batch_size", "sequence_length", "past_sequence_length", "total_sequence_length")
        )
        self.examples = {"input_ids": (torch.ones(2, 3, dtype=torch.int64), {0: batch, 1: new})}
        self.examples["attention_mask"] = (
            torch.ones(2, 8 if self.generates else 3, dtype=torch.int64),
            {0: batch, 1: total if self.generates else new},
        )
        optional = "position_ids" if self.generates else "token_type_ids"
        if optional in takes and (self.generates or getattr(config, "type_vocab_size", 0) > 1):
            self.examples[optional] = (torch.zeros(2, 3, dtype=torch.int64), {0: batch, 1: new})
        self.named = list(self.examples)
        # Shapes alone are traced, so this finds the outputs and the cache's layout without any arithmetic.
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            ones = torch.ones(2, 3, dtype=torch.int64)
            probe = model(input_ids=ones, attention_mask=ones, **({"use_cache": True} if self.generates else {}))
        self.results = [name for name in _OUTPUTS if getattr(probe, name, None) is not None]
        self.output_names = list(self.results)
        for index, layer in enumerate(probe.past_key_values.layers if self.generates else ()):
            for part, (_, heads, _, size) in (("key", layer.keys.shape), ("value", layer.values.shape)):
                self.examples[f"past_key_values.{index}.{part}"] = torch.zeros(2, heads, 5, size), {0: batch, 2: past}
                self.output_names.append(f"present.{index}.{part}")

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inputs, past = dict(zip(self.named, tensors, strict=False)), tensors[len(self.named) :]
        if not self.generates:
            outputs = self.model(**inputs)
            return tuple(outputs[name] for name in self.results)
        cache = transformers.DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[2 * index], past[2 * index + 1], index)
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(checkpoint: Checkpoint, opset: int, notes: list[str]) -> ir.Model:
    if opset < _OLDEST_OPSET:
        raise OliveExtError(f"torch's exporter cannot honour a 'target_opset' below {_OLDEST_OPSET}. Remove it.")
    try:
        with quietly():
            weightless = _weightless(checkpoint)
            recipes = _bind(weightless, checkpoint, notes)
            flat = _Flat(weightless).eval()
            tensors, axes = zip(*flat.examples.values(), strict=True)
            model: ir.Model = torch.onnx.export(
                flat,
                tensors,
                dynamo=True,
                dynamic_shapes=(axes,),
                input_names=list(flat.examples),
                output_names=flat.output_names,
                opset_version=opset,
                optimize=False,  # it would fold the stand-ins' values into the graph
                verbose=False,
            ).model
    except OliveExtError, MemoryError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OliveExtError(
            f"torch's exporter cannot trace this '{checkpoint.config['model_type']}' model ({cause}). "
            "Export it with Optimum, and give the ONNX model to the other passes."
        ) from error
    for name, value in model.graph.initializers.items():
        recipe = recipes.get(name.removeprefix("model."))
        assert value.const_value is not None
        value.const_value = Weight(recipe, name) if recipe else ir.Tensor(value.const_value.numpy(), name=name)
    # As inputs, the weights are safe from being read and folded.
    weights = [value for value in model.graph.initializers.values() if isinstance(value.const_value, Weight)]
    model.graph.inputs.extend(weights)
    with quietly():
        onnxscript.optimizer.optimize(model)
    gather_weights(model)
    fold_weights(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model.graph.metadata_props.clear()
    return model
