"""Writes the loops' bitcode beside this copy of the package. setup.py runs it, with only numba installed."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any


def examples() -> list[tuple[Any, tuple[Any, ...]]]:
    """Each loop, with arguments of the types that builds give it."""
    import numpy as np

    from olive_ext.checkpoints import mxfp4_kernel
    from olive_ext.quant import codes, rtn
    from olive_ext.weights import floats

    u1, u2, u4, f4 = (np.zeros(2, kind) for kind in ("u1", "u2", "u4", "f4"))
    matrix = np.zeros((2, 2), np.float32)
    return [
        (floats.widen, (u2, False, f4)),
        (floats.narrow, (f4, u2)),
        *((floats.transpose_into, (matrix.astype(kind), matrix.astype(kind), 0)) for kind in ("u2", "u4")),
        (floats.add_product, (matrix, matrix, matrix)),
        (rtn.quantize_blocks, (u1, 0, 32, 4, False, False, f4, matrix, matrix, u4, f4, u1)),
        (mxfp4_kernel.look_up, (u1, u1, matrix.astype("u4"), u4)),
        (codes.unpack_words, (u4, u4, 0, 0, u1)),
        (codes.decode, (matrix.astype("u1"), matrix.astype("u1"), matrix, u1.astype("i8"), matrix)),
        (codes.decode_table, (matrix.astype("u1"), f4, matrix, 0, 1, matrix)),
    ]


def main() -> None:
    os.environ |= {"NUMBA_OPT": "0", "NUMBA_LOOP_VECTORIZE": "0", "NUMBA_CPU_NAME": "generic"}
    sys.path.insert(0, str(Path(__file__).parents[2]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "olive_ext"]:
        del sys.modules[name]  # an installed release's start-up hook has imported that release
    from olive_ext.weights.native import BITCODE

    shutil.rmtree(BITCODE, ignore_errors=True)
    BITCODE.mkdir()
    for kernel, arguments in examples():
        kernel.bitcode_file(arguments).write_bytes(kernel.to_bitcode(arguments))


if __name__ == "__main__":
    main()
