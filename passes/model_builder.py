"""The Olive pass StreamingModelBuilder."""

from olive_ext.transforms import model_builder

from .base import StreamingPass


class StreamingModelBuilder(StreamingPass):
    transform = model_builder.StreamingModelBuilder
    __doc__ = transform.__doc__
