"""The Olive pass StreamingEmbeddingBuilder."""

from olive_ext.transforms import embedding

from .base import StreamingPass


class StreamingEmbeddingBuilder(StreamingPass):
    transform = embedding.StreamingEmbeddingBuilder
    __doc__ = transform.__doc__
