"""The Olive pass StreamingQuantization."""

from olive_ext.steps import quantization

from .base import StreamingPass


class StreamingQuantization(StreamingPass):
    transform = quantization.StreamingQuantization
    __doc__ = transform.__doc__
