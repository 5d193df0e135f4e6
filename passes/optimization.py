"""The Olive pass StreamingOrtTransformersOptimization."""

from olive_ext.transforms import optimization

from .base import StreamingPass


class StreamingOrtTransformersOptimization(StreamingPass):
    transform = optimization.StreamingOrtTransformersOptimization
    __doc__ = transform.__doc__
