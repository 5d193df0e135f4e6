"""The back end for DirectML: onnxruntime-genai, which knows its graph capture and its adapters."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from olive_ext.common.privacy import silence_libraries
from olive_ext.errors import OliveExtError
from olive_ext.runtime.devices import CannotStart, Device
from olive_ext.runtime.folder import GENAI_CONFIG, INPUTS_EMBEDS, Folder, read_config


class GenaiBackend:
    """DirectML takes several tokens only into an empty cache, so every prompt starts a new generator."""

    resumes = swaps = False

    def __init__(self, folder: Folder, device: Device, threads: int) -> None:
        decoder = read_config(folder.path, GENAI_CONFIG).get("model", {}).get("decoder")
        if decoder is None:
            raise CannotStart(
                f"{folder.path} has no {GENAI_CONFIG}, which {device} needs. "
                "A family with a builder gets one, unless it is built as a pair."
            )
        silence_libraries()
        rare = self._end = folder.vocab - 1
        try:
            import onnxruntime_genai as genai

            config = genai.Config(str(folder.path))
            config.clear_providers()
            if device.kind != "cpu":
                config.append_provider(device.kind)
                config.set_provider_option(device.kind, "device_index", str(device.index))
            # Stopping is decided above the back end, but GenAI insists on an end token. It gets a rare one.
            options = {"session_options": {"intra_op_num_threads": threads}}
            config.overlay(json.dumps({"model": {"eos_token_id": rare, "pad_token_id": rare, "decoder": options}}))
            self._model = genai.Model(config)
        except (ImportError, RuntimeError) as error:
            raise CannotStart(f"onnxruntime-genai cannot load {folder.path} on {device}: {error}") from None
        if self._model.device_type.lower() not in (device.kind, "directml" if device.kind == "dml" else ""):
            raise CannotStart(f"{device} did not start, and onnxruntime-genai took {self._model.device_type} instead.")
        self._genai, self._width, self._length = genai, folder.width, 0
        self._generator: Any = None
        self._choice = np.zeros((1, 1, folder.vocab), np.float32)
        self._tokens: list[int] = []
        self._prefix = np.empty(0)
        self.takes_prefix = INPUTS_EMBEDS in decoder.get("inputs", {})

    def resize(self, rows: int, length: int, held: Sequence[int]) -> None:
        self._generator, self._length = None, length

    def swap(self, rows: tuple[int, int], held: tuple[int, int]) -> None:
        raise AssertionError("there is one row")

    def _start(self) -> None:
        self._generator = None  # its cache goes before the next one is made
        params = self._genai.GeneratorParams(self._model)
        neutral = {"do_sample": False, "num_beams": 1, "min_length": 0, "repetition_penalty": 1.0}
        params.set_search_options(max_length=self._length, **neutral)
        self._generator = self._genai.Generator(self._model, params)
        if self.takes_prefix:
            self._generator.set_model_input(INPUTS_EMBEDS, self._prefix)
        self._generator.append_tokens(np.array(self._tokens, np.int32))

    def run(self, first: int, tokens: np.ndarray, lengths: np.ndarray, prefix: np.ndarray | None) -> np.ndarray:
        fresh = lengths[0] == tokens.size
        if fresh:
            self._tokens = []
            self._prefix = np.empty((1, 0, self._width), np.float32) if prefix is None else prefix[None]
        self._tokens += tokens[0].tolist()
        try:
            if fresh or self._tokens[-1] == self._end:
                self._start()
            else:  # DirectML refuses to append to a started generator, so its search is left only one choice
                self._choice[..., tokens.item()] = 1
                self._generator.set_logits(self._choice)
                self._choice[..., tokens.item()] = 0
                self._generator.generate_next_token()
            return np.array(self._generator.get_logits()[:, -1])
        except RuntimeError as error:
            raise OliveExtError(f"onnxruntime-genai failed: {error}") from None
