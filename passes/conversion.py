"""The Olive pass StreamingOnnxConversion."""

from olive_ext.transforms import conversion

from .base import StreamingPass


class StreamingOnnxConversion(StreamingPass):
    transform = conversion.StreamingOnnxConversion
    __doc__ = transform.__doc__
