"""The Python API: a loaded model, and a conversation with it."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from olive_ext.errors import OliveExtError
from olive_ext.formats.configs import GENERATION_CONFIG
from olive_ext.hardware.machine import physical_cores
from olive_ext.providers.table import CPU
from olive_ext.runtime.answer_parser import Layout, Piece
from olive_ext.runtime.batch_invariance import Padding, invariant_padding
from olive_ext.runtime.chat_format import ChatFormat
from olive_ext.runtime.devices import placements
from olive_ext.runtime.draft_model import DraftModel, read_draft
from olive_ext.runtime.folder import BuiltModel, read_folder
from olive_ext.runtime.generation import Generation, Request
from olive_ext.runtime.history import characters, checked_history
from olive_ext.runtime.huge_pages import HugePages
from olive_ext.runtime.kv_cache import KvCache
from olive_ext.runtime.loading import LoadedModel, load
from olive_ext.runtime.options import FOR_CHATS, Options, make_options, sampling_defaults, with_defaults
from olive_ext.runtime.scheduler import Scheduler
from olive_ext.runtime.sessions import Tuning
from olive_ext.runtime.speculation import Costs, Speculator
from olive_ext.runtime.tokenizer import Message, Tokenizer

if TYPE_CHECKING:
    from olive_ext.runtime.constraint import Grammars

Prompt = str | Sequence[int] | Sequence[Message]
DEFAULT_MAX_TOKENS = 1024
CHARACTERS_PER_TOKEN = 32
"""A prompt with more than this for each token of the context is refused without being tokenized."""


class TooLong(OliveExtError):
    """The request does not fit the context or the memory."""


def require_room(length: int, max_tokens: int | None, context: int, *, for_memory: bool = False) -> None:
    if length + (1 if max_tokens is None else max_tokens) > context:
        limit = "the free memory holds" if for_memory else "the context is"
        more = f" and {max_tokens} more are asked for" if max_tokens else ""
        raise TooLong(f"The prompt has {length} tokens{more}, but {limit} {context}.")


def require_tokens(tokens: Sequence[int], vocab: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab:
            raise OliveExtError(f"There is no token {token}: the model's ids run from 0 to {vocab - 1}.")


def _require_short(length: int, context: int) -> None:
    if length > context * CHARACTERS_PER_TOKEN:
        raise TooLong(f"The prompt has {length} characters, far more than a context of {context} tokens can hold.")


def encode_prompt(
    prompt: Prompt, tokenizer: Tokenizer, context: int, *, raw: bool, options: Options | None = None
) -> tuple[list[int], Layout | None]:
    """The tokens, and what the answer may look like if the chat template was applied."""
    options = options or Options()
    if isinstance(prompt, str) and not raw and tokenizer.template:
        prompt = [{"role": "user", "content": prompt}]
    given: list[Any] = [] if isinstance(prompt, str) else list(prompt)
    if not all(isinstance(token, Integral) for token in given):
        history = checked_history(given)
        _require_short(characters([history, list(options.offered.values())]), context)
        return ChatFormat(tokenizer).encode(history, options)
    if unused := [name for name in FOR_CHATS if getattr(options, name) != Options.model_fields[name].default]:
        raise OliveExtError(f"'{unused[0]}' needs a chat template, and this prompt goes through none.")
    if not isinstance(prompt, str):
        return list(map(int, given)), None
    _require_short(len(prompt), context)
    return tokenizer.encode(prompt, plain=not options.start_token), None


class Model:
    """A built model, ready to answer. Up to `max_batch` generations share each step, from any threads."""

    def __init__(
        self,
        path: str | Path | BuiltModel,
        *,
        provider: str | None = None,
        device_id: int | None = None,
        devices: str | Sequence[str] | None = None,
        threads: int | None = None,
        context: int | None = None,
        max_batch: int = 1,
        speculation: bool = True,
        draft: str | Path | None = None,
        quick_start: bool = False,
        genai: bool = False,
        tokenizer: Tokenizer | None = None,
        spare_memory: int | None = None,
    ) -> None:
        """`draft` is a small model's folder. `spare_memory` bounds the cache's bytes beyond one full context."""
        folder = self.folder = path if isinstance(path, BuiltModel) else read_folder(path)
        if min(max_batch, *(value for value in (threads, context, 1) if value is not None)) < 1:
            raise OliveExtError("'threads', 'context' and 'max_batch' must be at least 1.")
        if context and context > folder.spec.context:
            raise OliveExtError(
                f"A context of {context} was asked for, and the model has {folder.spec.context} at most."
            )
        self.tokenizer, self.threads = tokenizer or Tokenizer(folder), threads or physical_cores()
        if draft is not None and not speculation:
            raise OliveExtError("A draft model is for speculation, which was turned off. Leave out one of the two.")
        small = None if draft is None else read_draft(draft, folder, self.tokenizer)
        ways, pages = placements(folder, provider, device_id, devices), HugePages(folder.spec.profile.weights)
        with folder.verified():
            loaded = load(
                folder, ways, context, self.threads, Tuning(not small, max_batch > 1, quick_start), genai=genai
            )
        self.devices, self.passed_over, self._backend = loaded.devices, loaded.passed_over, loaded.backend
        self.speculates = speculation and loaded.backend.verifies
        if small and not self.speculates:
            self.passed_over.append(f"{folder.path} cannot verify drafts on {self.place}, so {small.path} is not used.")
        drafter = DraftModel(small, folder, self.devices[0], self.threads) if small and self.speculates else None
        self._schedule(loaded, drafter, max_batch, spare_memory)
        if any(device.provider is CPU for device in self.devices):
            pages.move(self.scheduler)

    def _schedule(self, loaded: LoadedModel, drafter: DraftModel | None, max_batch: int, spare: int | None) -> None:
        spec, budget = self.folder.spec, loaded.budget
        each = max(spec.profile.cache, 1)
        if drafter:
            shared = each + drafter.profile.cache
            budget, each = max((budget * each - drafter.profile.weights) // shared, 1), shared
        self.context = min(loaded.context, budget)
        self._short_of_memory = self.context < loaded.context
        if spare is not None:
            budget = min(budget, self.context + spare // each)
        self.max_batch, cache = self._arrange(max_batch, budget)
        cache.mirror, limit = drafter.backend if drafter else None, spec.rope_limit or self.context
        speculator = Speculator(cache, Costs.on(self.devices), drafter, limit, batches=self.max_batch > 1)
        self.scheduler = Scheduler(loaded.backend, self.folder, cache, speculator if self.speculates else None)

    def _arrange(self, max_batch: int, budget: int) -> tuple[int, KvCache]:
        """As many slots as give each request the answer that it would get alone, and fit the memory."""
        backend, on_cpu = self._backend, any(device.provider is CPU for device in self.devices)
        # With more threads than heads in all, the CPU's attention splits long sequences, and adds up in another order.
        least = -(-self.threads // self.folder.spec.heads) if on_cpu else 1
        independent = backend.resumes and (self.folder.spec.rope_limit or self.context) >= self.context
        for slots in dict.fromkeys((max_batch, min(max_batch, budget // self.context))) if independent else ():
            if 1 < slots <= budget // 16:
                padding = invariant_padding(backend, slots, least)
                if padding is None:  # even the cache's size may matter, so each request gets a new one
                    return 1, KvCache(backend, 1, Padding(), budget, grows=False)
                if padding(1) * self.context <= budget:
                    return slots, KvCache(backend, slots, padding, budget, grows=True)
        return 1, KvCache(backend, 1, Padding(), budget, grows=backend.resumes)

    @property
    def place(self) -> str:
        """Where it runs, in words."""
        return ", then ".join(map(str, self.devices))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The model's own sampling settings, which stand in for options that are left out."""
        return sampling_defaults(self.folder.config(GENERATION_CONFIG), str(self.folder.path / GENERATION_CONFIG))

    @cached_property
    def _end_ids(self) -> frozenset[int]:
        ends = (*self.folder.spec.end_ids, self.tokenizer.end_id)
        return frozenset(end for end in ends if end is not None and end < self.folder.vocab)

    @cached_property
    def _grammars(self) -> "Grammars":
        from olive_ext.runtime.constraint import Grammars

        return Grammars(self.tokenizer, self.folder.vocab, self._end_ids)

    def _ends(self, options: Options, layout: Layout | None) -> frozenset[int]:
        if options.is_fixed:
            return self._grammars.end_ids
        names = [*options.stop_words, *([layout.format.end_token] if layout and options.end_ids is None else ())]
        ends = [*(self._end_ids if options.end_ids is None else options.end_ids), *options.stop_ids]
        ends += [self.tokenizer.specials[name] for name in names if name in self.tokenizer.specials]
        return frozenset(end for end in ends if end < self.folder.vocab)

    def _prefix(self, given: Any) -> np.ndarray:
        if not self._backend.takes_prefix:
            raise OliveExtError(
                f'{self.folder.path} takes no prefix embeddings. Build it with "inputs_embeds": true in its conversion.'
            )
        prefix = np.ascontiguousarray(given, np.float32)
        prefix = prefix[0] if prefix.ndim == 3 and len(prefix) == 1 else prefix
        if prefix.ndim != 2 or prefix.shape[1] != self.folder.spec.hidden or not np.isfinite(prefix).all():
            raise OliveExtError(
                f"Prefix embeddings must be finite and of the shape [tokens, {self.folder.spec.hidden}], "
                f"not {list(prefix.shape)}."
            )
        return prefix

    def prepare(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        prefix: Any = None,
        repeatable: bool = True,
        usual_tokens: int = DEFAULT_MAX_TOKENS,
        model_defaults: bool = True,
        **options: Any,
    ) -> Generation:
        """A checked generation that has not joined the queue. Without `max_tokens`, it gets `usual_tokens` at most."""
        chosen, vocab = make_options(**options), self.folder.vocab
        chosen = with_defaults(chosen, self.defaults) if model_defaults else chosen
        tokens, layout = encode_prompt(prompt, self.tokenizer, self.context, raw=raw, options=chosen)
        tokens = tokens[-(chosen.keep_last or 0) :]
        if prefix is not None:
            prefix = self._prefix(prefix)
            tokens = [0] * len(prefix) + tokens
        if not tokens:
            raise OliveExtError("The prompt is empty.")
        require_tokens(
            [*tokens, *chosen.logit_bias, *(chosen.end_ids or ()), *chosen.stop_ids, *chosen.allowed_ids], vocab
        )
        require_room(len(tokens), chosen.max_tokens, self.context, for_memory=self._short_of_memory)
        most = min(self.context - len(tokens), usual_tokens) if chosen.max_tokens is None else chosen.max_tokens
        constrain = self._grammars.starter(chosen, layout) if chosen.is_constrained else None
        request = Request(tokens, chosen, most, self._ends(chosen, layout), prefix, layout, constrain, repeatable)
        return Generation(request, self.tokenizer, self.scheduler.advance)

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """Start an answer. A text goes through the chat template, unless `raw` is set or there is none."""
        generation = self.prepare(prompt, **options)
        self.scheduler.waiting.append(generation)
        return generation

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """The finished answer."""
        return self.stream(prompt, **options).wait()


class Chat:
    """A conversation. Each turn reads only what is new, and the oldest turns give way when the context is full."""

    def __init__(self, model: Model, system: str | None = None, **options: Any) -> None:
        model.tokenizer.require_template()
        self._model, self._options, self._checked = (
            model,
            options,
            make_options(**{name: options[name] for name in options.keys() & Options.model_fields}),
        )
        self._system = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self.forgotten = 0
        self.last: Generation | None = None

    def _start(self, question: dict[str, str]) -> Generation:
        asked = self._options.get("max_tokens") or min(DEFAULT_MAX_TOKENS, self._model.context // 4)
        for start in range(0, len(self.turns) + 1, 2):
            messages = [*self._system, *self.turns[start:], question]
            tokens, _ = ChatFormat(self._model.tokenizer).encode(checked_history(messages), self._checked)
            # Once some must go, more do, since each such turn has to read the whole history again.
            if len(tokens) + asked <= self._model.context * (0.7 if start else 1):
                break
        generation = self._model.stream(messages, repeatable=False, **self._options)
        self.turns, self.forgotten = self.turns[start:], self.forgotten + start // 2
        return generation

    def send(self, text: str) -> Generator[str, None, None]:
        """The answer's text as it comes."""
        with closing(self.parts(text)) as parts:
            yield from (piece.text for piece in parts if piece.text)

    def parts(self, text: str) -> Generator[Piece, None, None]:
        """The answer as it comes, with its reasoning. One that is broken off is remembered as far as it got."""
        question = {"role": "user", "content": text}
        generation = self.last = self._start(question)
        try:
            yield from generation.parts()
        finally:
            if generation.pieces:
                self.turns += [question, {"role": "assistant", "content": generation.text}]
