"""Times one set of prompts on our build, on PyTorch and on Optimum, each in a process of its own."""

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from olive_ext.common.documents import decode_text
from olive_ext.common.isolation import Failed, call_alone
from olive_ext.common.privacy import silence_libraries
from olive_ext.common.units import MIB
from olive_ext.errors import OliveExtError
from olive_ext.hardware.energy import Meter, nvml_counters, rapl_counters
from olive_ext.hardware.machine import physical_cores
from olive_ext.hardware.usage import peak_bytes
from olive_ext.runtime.folder import read_folder
from olive_ext.runtime.model import Model, encode_prompt, require_room
from olive_ext.runtime.tokenizer import Tokenizer
from olive_ext.selection.measuring import TIMEOUT

NEW_TOKENS = 48
MOST_PROMPTS = 1000
_PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain its running time.",
    "A library lends each book for three weeks, and allows two renewals unless someone is waiting for it. A reader "
    "borrowed a book on 3 March and renewed it once. On 10 April another reader asked for it. Explain step by step "
    "when the book must be back, and then write the reader a short, friendly reminder.",
)
Answer = Callable[[list[int], int], float]
"""Generates that many tokens after a prompt, and returns the seconds to the first."""


def _ours(path: str, threads: int, provider: str | None) -> tuple[Answer, str]:
    model = Model(path, threads=threads, provider=provider, speculation=False)

    def answer(prompt: list[int], count: int) -> float:
        return model.generate(prompt, max_tokens=count, end_ids=[], model_defaults=False).first_token_seconds

    return answer, model.place


def _through_generate(model: Any) -> Answer:
    import torch

    class Clock(list[float]):
        """transformers gives a streamer the prompt, and then each token."""

        def put(self, _: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    def answer(prompt: list[int], count: int) -> float:
        ids, clock, start = torch.tensor([prompt], device=model.device), Clock(), time.perf_counter()
        exactly = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **exactly)
        return clock[1] - start

    return answer


def _pytorch(reference: str, threads: int, provider: str | None) -> tuple[Answer, str]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    device = "cuda" if provider and torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(reference, dtype="auto", trust_remote_code=False).to(device)
    return _through_generate(model), f"{'CUDA' if device == 'cuda' else 'the CPU'}, {str(model.dtype)[6:]}"


def _optimum(reference: str, threads: int, provider: str | None) -> tuple[Answer, str]:
    import onnxruntime
    from optimum.onnxruntime import ORTModelForCausalLM

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    cuda = provider and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    provider = "CUDAExecutionProvider" if cuda else "CPUExecutionProvider"
    model = ORTModelForCausalLM.from_pretrained(reference, export=True, provider=provider, session_options=options)
    return _through_generate(model), f"{'CUDA' if model.device.type == 'cuda' else 'the CPU'}, float32"


_RUNNERS = {"olive-ext": _ours, "PyTorch": _pytorch, "Optimum": _optimum}


def time_runner(
    runner: str, location: str, prompts: list[list[int]], count: int, provider: str | None
) -> dict[str, Any]:
    silence_libraries()
    start = time.perf_counter()
    answer, device = _RUNNERS[runner](location, physical_cores(), provider)
    loading = time.perf_counter() - start
    answer(prompts[0][-4:], 2)
    meter, start, waiting = Meter([*nvml_counters(), *rapl_counters()]), time.perf_counter(), 0.0
    for prompt in prompts:
        waiting += answer(prompt, count)
        meter.update()
    return {
        "device": device,
        "load_seconds": loading,
        "first_token_seconds": waiting / len(prompts),
        "tokens_per_second": len(prompts) * (count - 1) / (time.perf_counter() - start - waiting),
        "memory_bytes": peak_bytes(),
        "joules_per_token": {source: joules / (len(prompts) * count) for source, joules in meter.joules.items()},
    }


def read_prompts(path: Path | None) -> list[str]:
    if path is None:
        return list(_PROMPTS)
    lines = decode_text(path.read_bytes(), str(path)).split("\n") if path.stat().st_size < 16 * MIB else []
    prompts = [line.strip() for line in lines if line.strip()]
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise OliveExtError(f"{path} must hold from 1 to {MOST_PROMPTS} prompts, one in each line, in under 16 MiB.")
    return prompts


def compare_speed(
    location: str, reference: str | None, texts: list[str], provider: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each runner's figures, or why it has none. A peer's failure is only noted; ours is raised."""
    folder = read_folder(location)
    tokenizer, count = Tokenizer(folder), min(NEW_TOKENS, folder.spec.context // 2)
    prompts = [encode_prompt(text, tokenizer, folder.spec.context, raw=False)[0] for text in texts]
    require_room(max(map(len, prompts)), count, folder.spec.context)
    ours = call_alone(f"{__name__}:time_runner", "olive-ext", location, prompts, count, provider, timeout=TIMEOUT)
    yield "olive-ext", ours
    for runner in ("PyTorch", "Optimum"):
        if reference is None:
            yield runner, {"absent": "It needs the checkpoint: give --reference."}
        elif runner == "Optimum" and not (find_spec("optimum") and find_spec("optimum.onnxruntime")):
            yield runner, {"absent": "It is not installed; the extra 'optimum' has it."}
        else:
            try:
                arguments = runner, reference, prompts, count, "cuda" if "CUDA" in ours["device"] else None
                yield runner, call_alone(f"{__name__}:time_runner", *arguments, timeout=TIMEOUT)
            except Failed as error:
                yield (
                    runner,
                    {"absent": f"It failed: {str(error).partition(' Set OLIVE_EXT_DEBUG')[0]}", "failed": True},
                )
