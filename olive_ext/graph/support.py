"""What a provider cannot do for a decoder, or only slowly."""

from collections.abc import Iterator

from olive_ext.common.units import format_size
from olive_ext.description import Decoder, MixtureOfExperts
from olive_ext.errors import OliveExtError
from olive_ext.providers.table import Provider

_REMEDY = "Build it for WebGPU, which runs on the same cards, with the workflow llama_v2_webgpu."


def check_support(decoder: Decoder, provider: Provider, name: str) -> Iterator[str]:
    """Refuses a decoder that the provider cannot run, and yields a note for what it runs slowly."""
    if not provider.recurrent and len(decoder.attentions) < len(decoder.layers):
        raise OliveExtError(f"{name} has recurrent layers, which {provider.title} cannot run. {_REMEDY}")
    experts = next((layer.mlp for layer in decoder.layers if isinstance(layer.mlp, MixtureOfExperts)), None)
    if experts is None or provider.experts:
        return
    expanded = 2 * experts.count * experts.intermediate * decoder.hidden
    if provider.max_buffer and 3 * expanded > provider.max_buffer:
        raise OliveExtError(
            f"{provider.title} has no operator for experts, and would expand those of one layer of {name} to "
            f"{format_size(3 * expanded)}, past its limit of {format_size(provider.max_buffer)}. {_REMEDY}"
        )
    yield (
        f"{provider.title} has no operator for experts, so each token runs through all {experts.count} instead of "
        f"{experts.chosen}, as slowly as in a dense model of this size. WebGPU runs only the chosen ones."
    )
