"""What a JSON schema or a forced tool call costs in decoding speed, on the CPU."""

import statistics
import time

from measure import arguments, row
from serving import built
from synthetic import checkpoint

from olive_ext.runtime import Model

PROMPT = "List thirty famous scientists as JSON, each with a name, a year of birth and a sentence about their work."
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"type": "integer"}, "work": {"type": "string"}},
    "required": ["name", "born", "work"],
}
SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": PERSON, "minItems": 30}},
    "required": ["people"],
}
TOOLS = [{"name": "save", "parameters": SCHEMA}]
CASES = {
    "schema": ({}, {"json_schema": SCHEMA}),
    "schema, sampling": ({"temperature": 0.7, "top_p": 0.9}, {"json_schema": SCHEMA}),
    "forced call": ({"tools": TOOLS}, {"tool_choice": "save"}),
}
"""Each with the options of both runs, and those that constrain the second."""


def speed(model: Model, count: int, batch: int, options: dict) -> float:
    """Tokens a second of one answer among `batch`."""
    fixed = {"temperature": 0, "seed": 0, "max_tokens": count, "min_tokens": count}
    answers = [model.stream(PROMPT, **fixed | options) for _ in range(batch)]
    assert all(len(answer.wait().tokens) == count for answer in answers)
    return answers[-1].tokens_per_second


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--rounds", type=int, default=5, help="free and constrained take turns; medians are shown")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    work = options.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    row("model", "case", "free, tokens/s", "constrained, tokens/s", "slower by")
    for name in options.models:
        folder = built(work, checkpoint(name, work).absolute(), f"{name}-ours")
        model = Model(folder, threads=options.threads, max_batch=options.batch, context=1024, speculation=False)
        for title, schema in (("the first schema", PERSON), ("another", SCHEMA)):
            start = time.perf_counter()
            model.prepare(PROMPT, json_schema=schema)
            row(name, f"preparing {title}", "", f"{1000 * (time.perf_counter() - start):.0f} ms", "")
        for title, (both, held) in CASES.items():
            rounds = [
                [speed(model, options.tokens, options.batch, one) for one in (both, both | held)]
                for _ in range(options.rounds)
            ]
            free, constrained = map(statistics.median, zip(*rounds, strict=True))
            row(name, title, f"{free:.1f}", f"{constrained:.1f}", f"{1 - constrained / free:.1%}")


if __name__ == "__main__":
    main()
