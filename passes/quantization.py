"""The Olive pass StreamingQuantization."""

from olive_ext.transforms import quantization

from .base import StreamingPass


class StreamingQuantization(StreamingPass):
    transform = quantization.StreamingQuantization
    __doc__ = transform.__doc__
