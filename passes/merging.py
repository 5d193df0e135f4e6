"""The Olive pass StreamingOptimumMerging."""

from olive_ext.transforms import merging

from .base import StreamingPass


class StreamingOptimumMerging(StreamingPass):
    transform = merging.StreamingOptimumMerging
    __doc__ = transform.__doc__
