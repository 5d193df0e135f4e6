"""The backend for DirectML: onnxruntime-genai, which knows its graph capture and its adapters."""

import json
import threading
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from olive_ext.common.privacy import silence_libraries
from olive_ext.errors import OliveExtError
from olive_ext.formats.spec import GENAI_CONFIG, WITHOUT_ARENA
from olive_ext.hardware.devices import CannotStart, Device
from olive_ext.hardware.webgpu import register_plugin
from olive_ext.providers.table import CUDA, CUDA_SETTINGS, DIRECTML, WEBGPU
from olive_ext.runtime.folder import BuiltModel

_MOST_CAPTURES = 32
"""ONNX Runtime keeps each generator's captured graph until the model is unloaded."""


class _Loaded:
    """GenAI's objects, which are released in the order that it needs."""

    def __init__(self) -> None:
        self.model: Any = None
        self.generator: Any = None
        self.captures = 0

    def release(self) -> None:
        self.generator = None
        self.model, self.captures = None, 0


class GenaiBackend:
    """DirectML takes several tokens only into an empty cache, so every prompt starts from a rewound generator.

    GenAI has one DirectML device in a process, and closes it when any model goes. So only one model is loaded at a
    time: using another unloads it, and it is loaded again when its own turn comes.
    """

    resumes = rewinds = verifies = False
    row_overhead, sizes = 0, range(1, 2)
    trial_sizes: Sequence[range] = ()
    _lock: ClassVar = threading.RLock()
    _resident: ClassVar[_Loaded] = _Loaded()

    def __init__(self, folder: BuiltModel, device: Device, threads: int, length: int) -> None:
        if GENAI_CONFIG not in folder.texts:
            raise CannotStart(f"{folder.path} has no {GENAI_CONFIG}, which {device} needs. Build it again.")
        self._folder, self._device, self._threads, self._length = folder, device, threads, length
        self.chunk = device.provider.prefill_chunk
        self._embeddings = folder.spec.graphs[0].named("embeddings")
        self.takes_prefix = self._embeddings is not None
        # Stopping is decided above the backend, but GenAI insists on an end token. It gets a rare one.
        self._end = folder.vocab - 1
        self._longest_step = folder.spec.profile.longest_step(device.provider, length) if device.gpu else length
        self._choice = np.zeros((1, 1, folder.vocab), np.float32)
        self._tokens: list[int] = []
        self._prefix: np.ndarray | None = None
        self._reusable = False
        self._loaded = _Loaded()
        weakref.finalize(self, self._unload, self._loaded)
        with self._lock:
            self._load()

    @classmethod
    def _unload(cls, loaded: _Loaded) -> None:
        with cls._lock:
            loaded.release()

    def _load(self) -> None:
        folder, device, kind = self._folder, self._device, self._device.provider.kind
        self._loaded.release()
        if device.gpu:
            GenaiBackend._resident.release()
            GenaiBackend._resident = self._loaded
        silence_libraries()
        options: dict[str, Any] = {"intra_op_num_threads": self._threads, "log_severity_level": 4}
        tokens = {"eos_token_id": self._end, "pad_token_id": self._end}
        try:
            import onnxruntime_genai as genai

            config = genai.Config(str(folder.path))
            config.clear_providers()
            if device.gpu:
                config.append_provider(kind)
                settings = {"luid": str(device.gpu.luid)} if device.provider is DIRECTML else {}
                settings |= CUDA_SETTINGS if device.provider is CUDA else {}
                if device.provider is WEBGPU:
                    settings = register_plugin(genai, device.gpu, capture=folder.spec.graphs[0].capturable)
                for name, value in settings.items():
                    config.set_provider_option(kind, name, value)
                options |= WITHOUT_ARENA
            config.overlay(json.dumps({"model": {**tokens, "decoder": {"session_options": options}}}))
            self._genai, self._loaded.model = genai, genai.Model(config)
        except (ImportError, RuntimeError) as error:
            raise CannotStart(f"onnxruntime-genai cannot load {folder.path} on {device}: {error}") from None
        if (found := self._loaded.model.device_type.lower()) not in (kind, device.provider.extra):
            raise CannotStart(f"{device} did not start, and onnxruntime-genai took {found} instead.")

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        """The cache has one length for good, since DirectML's pool would keep a buffer of every size."""

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        raise AssertionError("there is one row")

    def checkpoint(self, row: int, *, restore: bool) -> None:
        raise AssertionError("it does not resume")

    def verify(self, row: int, tokens: Sequence[int], length: int) -> np.ndarray:
        raise AssertionError("it does not resume")

    def _rewind(self, count: int) -> None:
        """Leaves an empty generator for a first step of `count` tokens. Its captured graph is kept where possible."""
        loaded = self._loaded
        # A single token would be replayed on the buffers of an earlier step, and embeddings can be set only once.
        reusable = count > 1 and self._prefix is None and self._folder.spec.rewindable
        if loaded.generator is not None and reusable and self._reusable:
            return loaded.generator.rewind_to(0)
        loaded.generator = None  # its cache goes before the next one is made
        if loaded.model is None or (self._device.gpu and loaded.captures >= _MOST_CAPTURES and self._is_unchanged()):
            self._folder.require_unchanged()
            self._load()
        params = self._genai.GeneratorParams(loaded.model)
        neutral = {"do_sample": False, "num_beams": 1, "min_length": 0, "repetition_penalty": 1.0}
        params.set_search_options(max_length=self._length, **neutral)
        loaded.generator, self._reusable = self._genai.Generator(loaded.model, params), reusable
        loaded.captures += 1
        if self._embeddings:
            self._given = np.empty((1, 0, self._folder.spec.hidden), np.float32)
            self._given = self._given if self._prefix is None else self._prefix[None]
            loaded.generator.set_model_input(self._embeddings, self._given)

    def _is_unchanged(self) -> bool:
        try:
            self._folder.require_unchanged()
        except OliveExtError:
            return False
        return True

    def _prefill(self) -> None:
        """What would not fit DirectML's largest buffer follows token by token, unless the length decides RoPE."""
        tokens, limit = self._tokens, self._folder.spec.rope_limit
        count = len(tokens) if limit and len(tokens) > limit else min(len(tokens), self._longest_step)
        needed = [index + 1 for index, token in enumerate(tokens) if token == self._end]
        count = max(count, *needed, 0 if self._prefix is None else len(self._prefix))
        self._rewind(count)
        self._loaded.generator.append_tokens(np.array(tokens[:count], np.int32))
        for token in tokens[count:]:
            self._decode(token)

    def _decode(self, token: int) -> None:
        """DirectML refuses to append to a started generator, so its search is left only one choice."""
        self._choice[..., token] = 1
        self._loaded.generator.set_logits(self._choice)
        self._choice[..., token] = 0
        self._loaded.generator.generate_next_token()
        self._logits = self._loaded.generator.get_logits()

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        fresh = lengths[0] == tokens.size
        if fresh:
            self._tokens, self._prefix = [], prefix
        self._tokens += tokens[0].tolist()
        with self._lock:
            try:
                if fresh or self._tokens[-1] == self._end or self._loaded.generator is None:
                    self._prefill()
                    self._logits = self._loaded.generator.get_logits()
                else:
                    self._decode(tokens.item())
            except RuntimeError as error:
                self._loaded.generator = None
                raise OliveExtError(f"onnxruntime-genai failed: {error}") from None
            return np.array(self._logits[:, -1])
