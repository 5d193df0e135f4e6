"""Lets ONNX Runtime's fusions handle weights as arrays, while all that they join or reshape remain recipes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx

from olive_ext.weights.layout import joined, reshaped, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.skeleton import Skeleton, new_token, placeholder, token_of


class Deferred:
    """Stands in for an array. Whatever it cannot express as a recipe reads the weight, and so is still right."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.shape, self.dtype, self.size = recipe, recipe.shape, recipe.dtype, recipe.size
        self.ndim = len(recipe.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.recipe.array(), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.recipe.array(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.recipe.array()[index]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Any:
        return Deferred(transposed(self.recipe)) if self.ndim == 2 else self.recipe.array().T

    def tobytes(self) -> Deferred:
        return self

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.transpose and len(args) == 1 and not kwargs:
            return self.T
        parts = args[0]
        if function in (np.stack, np.concatenate) and kwargs.get("axis") == 1 and all(map(_is_matrix, parts)):
            result = joined([part.recipe for part in parts], 1)
            return Deferred(
                reshaped(result, (result.height, len(parts), self.shape[1])) if function is np.stack else result
            )
        return function(*map(_read, args), **kwargs)


def _is_matrix(value: object) -> bool:
    return isinstance(value, Deferred) and value.ndim == 2


def _read(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_read, value))
    return np.asarray(value) if isinstance(value, Deferred) else value


@contextmanager
def deferred_weights(skeleton: Skeleton, fusion_class: Any) -> Iterator[None]:
    """Replaces the functions through which the fusions read and make tensors."""
    to_array, make_tensor, add = onnx.numpy_helper.to_array, onnx.helper.make_tensor, fusion_class.add_initializer

    def read(tensor: onnx.TensorProto, *args: Any) -> Any:
        token = token_of(tensor)
        return Deferred(skeleton.recipes[token]) if token else to_array(tensor, *args)

    def make(name: str, data_type: int, dims: Sequence[int], vals: Any, raw: bool = False) -> onnx.TensorProto:
        if not isinstance(vals, Deferred):
            return make_tensor(name, data_type, dims, vals, raw)
        token = new_token()
        skeleton.recipes[token] = reshaped(vals.recipe, [int(size) for size in dims])
        return placeholder(name, skeleton.recipes[token], token)

    def add_initializer(fusion: Any, name: str, data_type: int, dims: Any, vals: Any, raw: bool = True) -> Any:
        if not isinstance(vals, Deferred):
            return add(fusion, name, data_type, dims, vals, raw)
        tensor = make(name, data_type, dims, vals)
        fusion.model.add_initializer(tensor, fusion.this_graph_name)
        return tensor

    with (
        patch.object(onnx.numpy_helper, "to_array", read),
        patch.object(onnx.helper, "make_tensor", make),
        patch.object(fusion_class, "add_initializer", add_initializer),
    ):
        yield
