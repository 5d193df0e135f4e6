"""Requests in Chinese and English, 20 at a time, with dropped connections. Each answer must equal its solo one."""

import asyncio
import random
import time

from measure import arguments, row
from serving import built, post, server
from synthetic import checkpoint

from olive_ext.common.units import format_size
from olive_ext.hardware.machine import physical_cores

AT_ONCE, DROPPED_SHARE, KINDS = 20, 0.1, 250
PHRASES = (
    *(
        "Explain how tides work.",
        "List some prime numbers.",
        "Write to a friend about the weather.",
        "Why is ice slippery?",
    ),
    *("请用中文介绍一下长江。", "今天天气怎么样?", "把这句话翻译成英文:我喜欢读书。", "机器学习是什么?请举一个例子。"),
)
SYSTEM = "You answer in the language of the question. 请用提问的语言回答。" * 5


def request(chance: random.Random) -> tuple[str, dict]:
    text = " ".join(chance.choices(PHRASES, k=chance.choice([1, 1, 2, 4, 9])))
    fields = {
        "max_tokens": chance.randint(1, 64),
        "temperature": chance.choice([0, 0.9]),
        "seed": chance.getrandbits(30),
    }
    if chance.random() < 0.5:
        return "/v2/models/ensemble/generate", fields | {"text_input": text, "exclude_input_in_output": True}
    system = [{"role": "system", "content": SYSTEM}] * (chance.random() < 0.3)
    return "/v1/chat/completions", fields | {"messages": [*system, {"role": "user", "content": text}]}


async def answer(port: int, path: str, fields: dict, stream: bool, drop_after: float | None = None) -> str | None:
    route = path + "_stream" * (stream and path.startswith("/v2"))
    events = await post(port, route, fields | {"stream": stream}, drop_after)
    key = "delta" if stream else "message"
    return events and "".join(
        e["text_output"] if "text_output" in e else e["choices"][0][key].get("content", "") for e in events
    )


async def soak(process, port: int, count: int) -> None:
    chance = random.Random(0)
    kinds = [request(chance) for _ in range(KINDS)]
    solo = [await answer(port, *kind, stream=False) for kind in kinds]
    numbers, tally, start = iter(range(1, count + 1)), {"equal": 0, "different": 0, "dropped": 0}, time.perf_counter()

    async def client() -> None:
        for number in numbers:
            kind, patience = (
                chance.randrange(KINDS),
                chance.uniform(0, 0.5) if chance.random() < DROPPED_SHARE else None,
            )
            found = await answer(port, *kinds[kind], chance.random() < 0.5, patience)
            tally["dropped" if found is None else "equal" if found == solo[kind] else "different"] += 1
            if number % (count // 10) == 0:
                row(number, f"{time.perf_counter() - start:.0f} s", format_size(process.memory_info().rss), tally)

    await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    print(tally)
    raise SystemExit(tally["different"] > 0)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="135M")
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    work = options.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    folder = built(work, checkpoint(options.model, work).absolute(), f"{options.model}-ours")
    with server(folder, physical_cores()) as (process, port):
        asyncio.run(soak(process, port, options.requests))


if __name__ == "__main__":
    main()
