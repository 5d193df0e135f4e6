"""Runs numba's loops without waiting for numba.

Four fifths of its compile time do not depend on the processor. So a wheel brings that work along, as LLVM bitcode, and
the first call only optimizes it for this processor. Where there is no such bitcode, numba does it all.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from numba import njit, typeof
from numba.core.runtime import _nrt_python

BITCODE = Path(__file__).with_name("bitcode")
_MACHINE_CODE = Path(__file__).with_name("__pycache__")
_INLINED = Path(__file__).with_name("floats.py")
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_ENTRY = "entry"
_turn = threading.Lock()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _kind(argument: Any) -> str:
    if not isinstance(argument, np.ndarray):
        return type(argument).__name__
    return f"{argument.dtype.str}{argument.ndim}{argument.flags.c_contiguous and argument.flags.aligned}"


def _flattened(arguments: Sequence[Any]) -> list[int]:
    """numba passes an array as its owner, its Python object, its size, its item size, its data, shape and strides."""
    words: list[int] = []
    for one in arguments:
        is_array = isinstance(one, np.ndarray)
        words += (0, 0, one.size, one.itemsize, one.ctypes.data, *one.shape, *one.strides) if is_array else (one,)
    return words


@functools.cache
def _processor() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("MemInfo_alloc_aligned", "MemInfo_call_dtor"):
        llvm.add_symbol(f"NRT_{name}", _nrt_python.c_helpers[name])
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> llvm.TargetMachine:
    name, features = _processor()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=3, jit=True)


def _compiled(bitcode: bytes) -> bytes:
    module, machine = llvm.parse_bitcode(bitcode, llvm.create_context()), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for is_last in (
        False,
        True,
    ):  # reference counts can be pruned once calls are inlined, and must be before vectorizing
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_vectorization = tuning.loop_unrolling = is_last
        builder = llvm.create_pass_builder(machine, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(module, builder)
    return bytes(machine.emit_object(module))


def _machine_code(path: Path) -> bytes:
    host = " ".join([llvm.get_process_triple(), *_processor(), llvmlite.__version__])
    kept = _MACHINE_CODE / f"{path.stem}.{_digest(host.encode())}.o"
    with suppress(OSError):
        stored = kept.read_bytes()
        if stored[:16] == _digest(stored[16:]).encode():
            return stored[16:]
    code = _compiled(path.read_bytes())
    with suppress(OSError):  # a read-only installation
        kept.parent.mkdir(exist_ok=True)
        kept.write_bytes(_digest(code).encode() + code)
    return code


class _Loaded:
    def __init__(self, path: Path, example: Sequence[Any]) -> None:
        code = _machine_code(path)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        words = [ctypes.c_bool if isinstance(word, bool) else ctypes.c_int64 for word in _flattened(example)]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *words)
        self._entry = prototype(self._engine.get_function_address(_ENTRY))

    def __call__(self, *arguments: Any) -> None:
        result, exception = ctypes.byref(ctypes.c_void_p()), ctypes.byref(ctypes.c_void_p())
        if self._entry(result, exception, *_flattened(arguments)) not in (0, -2):  # done, or done with None
            raise MemoryError("A compiled loop could not get its working memory.")


class Kernel:
    """A loop that takes arrays, integers and flags, returns nothing, and releases the GIL."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[tuple[str, ...], Callable[..., None]] = {}

    @functools.cached_property
    def by_numba(self) -> Any:
        return njit(cache=True, **_OPTIONS)(self._function)

    def bitcode_file(self, arguments: Sequence[Any]) -> Path:
        """Its name changes with the source, whatever line ends a checkout gave that."""
        sources = (Path(self._function.__code__.co_filename), _INLINED, Path(__file__))
        texts = [*(source.read_text("utf-8") for source in sources), *map(_kind, arguments)]
        return BITCODE / f"{self._function.__name__}-{_digest(*map(str.encode, texts))}.bc"

    def to_bitcode(self, arguments: Sequence[Any]) -> bytes:
        """For arguments of these types. numba must have been imported with its optimizations off."""
        types = tuple(map(typeof, arguments))
        compiled = njit([types], no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(self._function)
        module = llvm.parse_assembly(compiled.inspect_llvm(types), llvm.create_context())
        module.get_function(compiled.overloads[types].fndesc.llvm_func_name).name = _ENTRY
        return bytes(module.as_bitcode())

    def _variant(self, arguments: Sequence[Any]) -> Callable[..., None]:
        with suppress(FileNotFoundError, RuntimeError):  # the second if this LLVM is older than the wheel's
            return _Loaded(self.bitcode_file(arguments), arguments)
        return self.by_numba

    def __call__(self, *arguments: Any) -> None:
        kinds = tuple(map(_kind, arguments))
        if kinds not in self._variants:
            with _turn:
                self._variants[kinds] = self._variants.get(kinds) or self._variant(arguments)
        self._variants[kinds](*arguments)
