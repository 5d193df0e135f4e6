"""The Olive pass StreamingOrtTransformersOptimization."""

from olive_ext.steps import optimization

from .base import StreamingPass


class StreamingOrtTransformersOptimization(StreamingPass):
    transform = optimization.StreamingOrtTransformersOptimization
    __doc__ = transform.__doc__
