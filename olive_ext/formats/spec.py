"""The one description of a built model. It is derived from the finished graph and stored in the manifest."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from olive_ext.formats.memory import EMBEDDING_BATCH, MemoryEstimate, MemoryProfile
from olive_ext.providers.table import Provider, find_provider

GENAI_CONFIG, STAGES = "genai_config.json", "stages.json"
STAGES_FORMAT = 1
INPUTS_EMBEDS, USE_CACHE_BRANCH = "inputs_embeds", "use_cache_branch"
IN_PLACE = "olive_ext.cache_in_place"
"""Model metadata: past and present may be one buffer, and sequences are padded on the right."""
CAPTURABLE = "olive_ext.capturable"
"""Model metadata: its provider can record a decoding step, and replay it."""
LOGIT_OFFSETS = "/lm_head/offsets"
"""A constant of zero, int32 [1, 1, 1]: how far before the last token lies each position that gets logits."""
EMBEDDING_SETTINGS = "olive_ext.embedding"
"""Model metadata: an EmbeddingSpec, as JSON."""

WITHOUT_ARENA = {"ep.dml.disable_memory_arena": "1"}
"""DirectML's arena rounds each prompt's buffer up to a power of two, and keeps one of every size for good."""

Role = Literal[
    "tokens",
    "mask",
    "positions",
    "embeddings",
    "cache_branch",
    "pooling_mask",
    "logits",
    "sentence_embedding",
    "hidden",
    "other",
]
"""`hidden` is what one stage hands to the next."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class TensorSpec(_Record):
    name: str
    role: Role
    dtype: str


class StateSpec(_Record):
    """A tensor that a step hands to the next one."""

    input: str
    output: str
    dtype: str
    shape: tuple[int | Literal["batch", "length"], ...]
    rewindable: bool
    """Whether it can be cut back to an earlier token."""


class GraphSpec(_Record):
    file: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[StateSpec, ...]
    memory: MemoryProfile
    capturable: bool = False
    has_offsets: bool = False
    """Whether it has `LOGIT_OFFSETS`."""
    needs: tuple[str, ...] = ()
    """What in it older releases of ONNX Runtime get wrong."""

    def named(self, role: Role) -> str | None:
        return next((tensor.name for tensor in (*self.inputs, *self.outputs) if tensor.role == role), None)


class EmbeddingSpec(_Record):
    """How texts are given to a model that turns each into one vector."""

    dimensions: PositiveInt
    max_tokens: PositiveInt
    normalizes: bool
    lowercases: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    """A key of `prompts`."""


class ModelSpec(_Record):
    format: Literal[1, 2] = 2
    """Format 1 lacks the fields that have defaults."""
    built_for: str | None
    """A provider's kind, if the folder says."""
    graphs: tuple[GraphSpec, ...]
    staged: bool
    """Whether the graphs are stages, which run in turn. Otherwise several are components, such as a decoder pair."""
    weight_files: tuple[str, ...]
    """The graphs, and the files that hold their tensors."""
    vocab: PositiveInt | None
    hidden: PositiveInt
    heads: PositiveInt
    context: PositiveInt
    end_ids: tuple[int, ...]
    rope_limit: PositiveInt | None
    """The length past which every position's rotation depends on the length of the whole sequence."""
    refills: bool
    """Whether the cache must be computed again on passing that limit, as with LongRoPE."""
    outdated: bool = False
    """Whether it was built by a release whose graphs DirectML refuses or miscomputes."""
    embedding: EmbeddingSpec | None = None

    @property
    def provider(self) -> Provider | None:
        return find_provider(self.built_for)

    @property
    def profile(self) -> MemoryProfile:
        profiles = [graph.memory for graph in self.graphs]
        together = MemoryProfile.together(profiles)
        return together if self.staged else replace(max(profiles, key=lambda one: one.cache), weights=together.weights)

    def memory(self, provider: Provider, context: int, batch: int = 1) -> MemoryEstimate:
        return self.profile.estimate(provider, max(context, EMBEDDING_BATCH) if self.embedding else context, batch)

    @property
    def rewindable(self) -> bool:
        return all(state.rewindable for graph in self.graphs for state in graph.states)

    @property
    def in_place(self) -> bool:
        return all(graph.memory.in_place for graph in self.graphs)

    @property
    def why_not_generative(self) -> str | None:
        """The end of a sentence about the folder."""
        if self.embedding:
            return "holds an embedding model, which cannot generate. Use `olive-ext embed` or `olive-ext serve`."
        if len(self.graphs) > 1 and not self.staged:
            return (
                f"has {', '.join(graph.file for graph in self.graphs)}, and generating needs one decoder without an "
                "encoder. Merge a decoder pair with the workflow optimum_merge."
            )
        if not all(graph.states for graph in self.graphs):
            return "holds no decoder with a cache: it needs inputs named past_key_values.N.key and .value."
        if odd := [tensor.name for graph in self.graphs for tensor in graph.inputs if tensor.role == "other"]:
            return f"has the input {', '.join(odd)}, which cannot be made from a text."
        if not self.graphs[0].named("tokens") or not self.graphs[-1].named("logits"):
            return "has no input named input_ids or no output named logits, so it cannot generate."
        return None if self.vocab else "has no config.json with a 'vocab_size'. Copy it there from the checkpoint."
