"""The Olive pass StreamingSplitModel."""

from olive_ext.transforms import splitting

from .base import StreamingPass


class StreamingSplitModel(StreamingPass):
    transform = splitting.StreamingSplitModel
    __doc__ = transform.__doc__
