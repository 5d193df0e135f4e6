"""StreamingOnnxConversion: a checkpoint becomes a standard-operator ONNX model."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import onnx_ir as ir
from pydantic import Field

from olive_ext.checkpoints.checkpoint import Checkpoint
from olive_ext.checkpoints.config import with_floats
from olive_ext.checkpoints.describe import bind, describe
from olive_ext.checkpoints.tokenizer import TOKENIZER, companions_of, special_tokens
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.formats.spec import INPUTS_EMBEDS
from olive_ext.graph.decoder import OPSET, build_decoder
from olive_ext.graph.genai import record_decoder
from olive_ext.graph.precision import HalfPolicy, to_float16
from olive_ext.graph.support import check_support
from olive_ext.transforms.base import SINGLE, Context, LazyModel, Transform

PAIR = ("decoder_model", "decoder_with_past_model")


class StreamingOnnxConversion(Transform):
    """Converts a checkpoint to ONNX without loading it."""

    twin_of: ClassVar[str] = "OnnxConversion"
    cannot_honour: ClassVar[dict[str, str]] = dict.fromkeys(
        ("user_script", "script_dir"), "no model is loaded for a script to act on"
    )

    target_opset: int | None = Field(
        default=None, ge=14, le=OPSET, description="The standard opset to write, from 14 to 21."
    )
    torch_dtype: Literal["float32", "float16", "torch.float32", "torch.float16"] | None = Field(
        default=None, description="The graph's float type: float32 (the default) or float16."
    )
    decoder_pair: bool = Field(
        default=False, description="Give a decoder and a decoder-with-past instead of one graph."
    )
    all_logits: bool = Field(default=False, description="Give logits for every position instead of the last.")
    inputs_embeds: bool = Field(default=False, description="Also take embeddings for the first positions.")
    ignore_config_keys: list[str] = Field(
        default=[], description="Keys of config.json that have no effect on the model."
    )
    dynamic: Literal[True] = Field(default=True, description="Batch and sequence axes are always dynamic.")
    past_key_value_name: Literal["past_key_values"] = Field(
        default="past_key_values", description="The cache inputs' name."
    )
    merge_adapter_weights: Literal[True] = Field(default=True, description="An adapter is always merged.")
    save_metadata_for_token_generation: bool = Field(
        default=True, description="Whether tokenizer and configs go along."
    )
    use_dynamo_exporter: bool = Field(default=False, description="Has no effect: the graph is built the same way.")
    optimize: bool = Field(default=True, description="Has no effect: the graph has nothing to fold.")
    device: str | None = Field(default=None, description="Has no effect: no model is run.")
    parallel_jobs: int | None = Field(default=None, description="Has no effect: see `threads`.")

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        if not isinstance(model, Checkpoint):
            raise OliveExtError("StreamingOnnxConversion takes a checkpoint, but its input is already an ONNX model.")
        context.notes += model.notes
        companions = companions_of(model, with_tokenizer=self.save_metadata_for_token_generation)
        graphs = self._build(model, companions, context) if model.has_builder else self._export(model, context)
        if self.torch_dtype and self.torch_dtype.endswith("16"):
            for graph in graphs.values():
                to_float16(graph, HalfPolicy(lambda name: name == INPUTS_EMBEDS))
        if not self.save_metadata_for_token_generation:
            companions = {}
        elif TOKENIZER not in companions:
            context.notes.append(f"{model.repository.name} has no tokenizer, so the output has none.")
        attributes: dict[str, Any] = {**model.config, "_name_or_path": model.repository.name}
        return LazyModel(graphs, companions, attributes)

    def _build(self, checkpoint: Checkpoint, companions: dict[str, Companion], context: Context) -> dict[str, ir.Model]:
        config, source = checkpoint.config, checkpoint.repository.name
        decoder = describe(config, f"The config of {source}", self.ignore_config_keys)
        context.notes += check_support(decoder, context.provider, source)
        weights = bind(decoder, config["model_type"], checkpoint.tensors, source)
        graphs = {}
        for name, has_past in zip(PAIR, (False, True), strict=True) if self.decoder_pair else [(SINGLE, True)]:
            graphs[name] = build_decoder(
                decoder,
                weights,
                opset=self.target_opset or (context.provider.branch_opset if self.decoder_pair else OPSET),
                has_past=has_past,
                all_logits=self.all_logits,
                prefix=self.inputs_embeds,
                centres_keys=context.provider.centres_keys,
                dense_experts=not context.provider.experts,
            )
            record_decoder(graphs[name], decoder, special_tokens(checkpoint, companions, decoder.vocab))
        return graphs

    def _export(self, checkpoint: Checkpoint, context: Context) -> dict[str, ir.Model]:
        if option := next((name for name in ("decoder_pair", "inputs_embeds") if getattr(self, name)), None):
            raise OliveExtError(f"'{option}' needs a family with a builder, not {checkpoint.config['model_type']}.")
        from olive_ext.transforms.export import export

        context.notes.append(f"'{checkpoint.config['model_type']}' has no builder, so torch's exporter traces it.")
        checkpoint = replace(checkpoint, config=with_floats(checkpoint.config))
        return {SINGLE: export(checkpoint, self.target_opset or OPSET, context.notes)}
