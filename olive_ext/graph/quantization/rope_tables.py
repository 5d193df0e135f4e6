"""Leaves large tables of rotary embeddings out of the file. ONNX Runtime computes them once, as it loads the model."""

import numpy as np
import onnx_ir as ir

from olive_ext.common.units import MIB
from olive_ext.graph.emit import Emitter, recipe_of
from olive_ext.graph.rope import Table
from olive_ext.weights.values import uncast


def large_tables(model: ir.Model) -> dict[ir.Value, Table]:
    recipes = {value: recipe for value in model.graph.initializers.values() if (recipe := recipe_of(value))}
    return {
        value: table
        for value, recipe in recipes.items()
        if isinstance(table := uncast(recipe), Table) and recipe.nbytes > MIB
    }


def compute_tables_at_load(model: ir.Model) -> None:
    e = Emitter(model.graph).before(model.graph[0])
    for value, table in large_tables(model).items():

        def angles(table: Table = table) -> ir.Value:
            ones = e("ConstantOfShape", table.shape, value=ir.Tensor(np.ones(1, np.float32)))
            return e("Mul", e("CumSum", ones, 0, exclusive=1), np.array(table.frequencies, np.float32))

        e.scope, dtype = "/model/shared", value.dtype
        turned = e(table.function.__name__.title(), e.shared((table.frequencies, table.positions), angles))
        assert dtype is not None
        value.replace_all_uses_with(e.cast(turned if table.gain == 1 else e("Mul", turned, float(table.gain)), dtype))
        del model.graph.initializers[value.name or ""]
