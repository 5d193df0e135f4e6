"""StreamingEmbeddingBuilder: a sentence-transformers model becomes one graph from tokens to vectors."""

from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir
from pydantic import Field, PositiveInt

from olive_ext.checkpoints.checkpoint import Checkpoint, read_checkpoint
from olive_ext.checkpoints.config import with_floats
from olive_ext.checkpoints.describe import bind, describe
from olive_ext.checkpoints.encoders import ENCODERS, bind_encoder, describe_encoder
from olive_ext.checkpoints.families import FAMILIES
from olive_ext.checkpoints.sentence_modules import read_modules, refuse_other_kinds
from olive_ext.checkpoints.tokenizer import TOKENIZER, companions_of
from olive_ext.description import EMBEDDING, HEAD
from olive_ext.errors import OliveExtError, require_package
from olive_ext.formats.configs import positive
from olive_ext.formats.spec import EMBEDDING_SETTINGS, EmbeddingSpec
from olive_ext.graph.decoder import OPSET
from olive_ext.graph.embedding.bodies import decoder_body, exported_body
from olive_ext.graph.embedding.encoder import build_encoder
from olive_ext.graph.embedding.pooling import add_pooling
from olive_ext.graph.overflow import scale_stream
from olive_ext.graph.precision import HalfPolicy, to_float16
from olive_ext.graph.support import check_support
from olive_ext.transforms.base import SINGLE, Context, LazyModel, Transform

_UNSAID_CONTEXT = 512
_TOKENIZER_SETTINGS = "tokenizer_config.json"


@dataclass(frozen=True)
class _Body:
    """The transformer, whose one output is each token's last state."""

    model: ir.Model
    context: int
    precision: str

    @property
    def hidden(self) -> int:
        shape = self.model.graph.outputs[0].shape
        assert shape is not None
        return int(str(shape[2]))


class StreamingEmbeddingBuilder(Transform):
    """Builds a sentence-transformers model, with its pooling and the layers after it, without loading it."""

    precision: Literal["float32", "float16"] | None = Field(
        default=None, description="The transformer's type. By default, float16 for a GPU."
    )
    max_seq_length: PositiveInt | None = Field(
        default=None, description="The most tokens of a text that are read, instead of the model's own limit."
    )
    ignore_config_keys: list[str] = Field(
        default=[], description="Keys of config.json that have no effect on the model."
    )

    def apply(self, model: Checkpoint | LazyModel, context: Context) -> LazyModel:
        if not isinstance(model, Checkpoint):
            raise OliveExtError("StreamingEmbeddingBuilder takes a checkpoint, but its input is already an ONNX model.")
        refuse_other_kinds(model)
        context.notes += model.notes
        repository, body = model.repository, self._body(model, context)
        modules = read_modules(repository, body.hidden, context.notes)
        companions = companions_of(replace(model, task="feature-extraction"), with_tokenizer=True)
        if TOKENIZER not in companions:
            raise OliveExtError(f"{repository.name} has no tokenizer. Copy its files there.")
        if body.precision == "float16":
            if context.provider.scales_stream:
                scale_stream(body.model.graph, narrow_norms=context.provider.narrow_norms)
            to_float16(body.model, HalfPolicy(keeps_io=lambda _: True))
        add_pooling(body.model.graph, modules.pooling, modules.layers, modules.weights, modules.dimensions)

        if self.max_seq_length and self.max_seq_length > body.context:
            raise OliveExtError(f"'max_seq_length' is {self.max_seq_length}, and the model has {body.context} at most.")
        tokenizer = repository.json(_TOKENIZER_SETTINGS) if _TOKENIZER_SETTINGS in repository.names else {}
        limit = self.max_seq_length or modules.max_tokens or positive(tokenizer, "model_max_length") or body.context
        settings = EmbeddingSpec(
            dimensions=modules.dimensions,
            max_tokens=min(limit, body.context),
            normalizes=modules.normalizes,
            lowercases=modules.lowercases,
            prompts=modules.prompts,
            default_prompt=modules.default_prompt,
        )
        body.model.metadata_props[EMBEDDING_SETTINGS] = settings.model_dump_json()
        steps = [f"{' and '.join(modules.pooling.modes)} pooling", *(type(layer).__name__ for layer in modules.layers)]
        context.notes.append(
            f"Up to {settings.max_tokens} tokens become {settings.dimensions} numbers: "
            f"{model.config['model_type']} in {body.precision}, {', '.join(steps)}."
        )
        return LazyModel({SINGLE: body.model}, companions, {**model.config, "_name_or_path": repository.name})

    def _body(self, checkpoint: Checkpoint, context: Context) -> _Body:
        repository, provider, kind = checkpoint.repository, context.provider, checkpoint.config["model_type"]
        name = f"The config of {repository.name}"
        precision = self.precision or ("float16" if provider.is_gpu else "float32")
        if checkpoint.config.get("auto_map") and "auto_map" not in self.ignore_config_keys:
            raise OliveExtError(
                f"{name} names code of its own, which is never run. If that computes what transformers' "
                f"'{kind}' does, list 'auto_map' in this pass's 'ignore_config_keys'."
            )
        if kind in ENCODERS:
            encoder = describe_encoder(checkpoint.config, name, self.ignore_config_keys)
            weights = bind_encoder(encoder, kind, checkpoint.tensors, repository.name)
            return _Body(build_encoder(encoder, weights, provider), encoder.context, precision)
        if kind in FAMILIES and not checkpoint.config.get("use_bidirectional_attention"):
            checkpoint = read_checkpoint(repository, context.comparer, checkpoint.adapter, "text-generation")
            if checkpoint.has_builder:
                decoder, tensors = describe(checkpoint.config, name, self.ignore_config_keys), checkpoint.tensors
                context.notes += check_support(decoder, provider, repository.name)
                unused_head = {HEAD: tensors[EMBEDDING]} if EMBEDDING in tensors else {}
                weights = bind(decoder, kind, tensors | unused_head, repository.name)
                body = decoder_body(decoder, weights, provider, half=precision == "float16")
                return _Body(body, decoder.context, precision)
        return self._exported(checkpoint, context)

    def _exported(self, checkpoint: Checkpoint, context: Context) -> _Body:
        """It stays float32 by default, since nothing is known of the range of its activations."""
        config, kind = with_floats(checkpoint.config), checkpoint.config["model_type"]
        if config.get("is_encoder_decoder"):
            raise OliveExtError(f"'{kind}' is an encoder-decoder model, which olive-ext cannot build for embeddings.")
        require_package("torch", f"'{kind}' has no builder, and exporting it")
        from olive_ext.transforms.export import export

        context.notes.append(f"'{kind}' has no builder, so torch's exporter traces it.")
        traced = replace(checkpoint, config=config | {"use_cache": False}, task="feature-extraction")
        limit = positive(config, "max_position_embeddings", "n_positions") or _UNSAID_CONTEXT
        return _Body(exported_body(export(traced, OPSET, context.notes)), limit, self.precision or "float32")
