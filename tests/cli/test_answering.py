"""generate, chat and evaluate --speed, as commands."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from olive_ext.hardware.energy import Meter, rapl_counters
from olive_ext.runtime import Chat, Model
from support.workflows import CONVERT, OPTIMIZE, build, command, command_line

TEXT = "Größe, 模型\nand more"


def answer(folder, *options):
    done = command("olive-ext", "generate", folder, "--max-tokens", 12, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_generate_streams_the_answer_alone_and_needs_no_heavy_import(exact):
    options = "--max-tokens", 30, "--temperature", 0.8, "--top-k", 40, "--top-p", 0.9, "--repetition-penalty", 1.2
    Path("sitecustomize.py").write_text(
        "import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    )
    legacy = {"PYTHONPATH": str(Path.cwd()), "PYTHONIOENCODING": "cp1252"}
    done = command("olive-ext", "generate", exact, "-p", TEXT, *options, "--seed", 3, "--bad-word", "\r", env=legacy)
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}
    assert done.stdout == Model(exact).generate(TEXT, max_tokens=30, bad_words="\r", **sampling).text + "\n"
    assert "on the CPU" in done.stderr and " a second" in done.stderr
    imported = set(done.stderr.split())
    assert "onnxruntime" in imported and not imported & {"torch", "olive", "transformers", "onnx_ir", "numba"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_people_save_it(exact, encoding):
    Path("prompt.txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode(encoding))
    assert answer(exact, "--prompt-file", "prompt.txt")["tokens"] == Model(exact).generate(TEXT, max_tokens=12).tokens


def test_schemas_tools_and_scores(exact):
    Path("schema.json").write_text('{"enum": ["é"]}', encoding="utf-16")
    found = answer(exact, "-p", TEXT, "--json-schema", "schema.json", "--log-probs", "--score-prompt", "--min-p", 0.1)
    assert found["text"] == '"é"' and len(found["log_probs"]) == len(found["tokens"])
    assert len(found["prompt_log_probs"]) == found["prompt_tokens"] - 1
    forced = "--tools", '[{"name": "now"}]', "--tool-choice", "now", "--no-thinking", "--template-arg", "a=1"
    assert command("olive-ext", "generate", exact, "-p", "a", *forced).stdout == '{"name": "now", "arguments": {}}\n'


def test_token_ids_and_a_prefix_file(long_llama):
    folder = build(long_llama.path, CONVERT | {"inputs_embeds": True}, OPTIMIZE)
    rows = long_llama.model.get_input_embeddings().weight.detach().numpy()[[7, 8]]
    np.save("prefix.npy", rows)
    safetensors.numpy.save_file({"prompt_embeddings": rows}, "adapter_model.safetensors")
    expected = answer(folder, "--token-ids", "[7, 8, 9]")["tokens"]
    for file in ("prefix.npy", "adapter_model.safetensors"):
        assert answer(folder, "--token-ids", "9", "--prefix", file)["tokens"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "Give one of --prompt"),
        (("--token-ids", "1,x"), "'x' is none"),
        (("-p", "a", "--provider", "cuda"), "CUDA"),
        (("--prompt-file", "latin.txt"), "Save it as UTF-8"),
        (("-p", "a", "--top-p", 2), "'top_p'"),
    ],
)
def test_generate_refuses(exact, options, message):
    Path("latin.txt").write_bytes(b"caf\xe9 noir")
    done = command("olive-ext", "generate", exact, *options)
    assert (done.returncode, done.stdout) == (1, "") and message in done.stderr


def test_chat_keeps_its_history_until_it_is_cleared(exact):
    line = command_line("olive-ext", "chat", exact, "--max-tokens", 8, "--system", "Be brief.", "--bad-word", "\r")
    typed = "\ufeff模型\r\n\r\nagain\\\nand again\n/clear\n模型\n/exit\nnever\n"
    done = subprocess.run(line, input=typed, capture_output=True, encoding="utf-8", check=True)
    chat = Chat(Model(exact), "Be brief.", max_tokens=8, bad_words="\r")
    first, second = ("".join(chat.send(text)) for text in ("模型", "again\nand again"))
    assert done.stdout == f"{first}\n{second}\n{first}\n" and "cached" in done.stderr


def test_speed_is_timed_beside_the_peers(exact, long_llama):
    Path("prompts.txt").write_text("one\n\ntwo\n")
    arguments = "--speed", "--reference", long_llama.path, "--text", "prompts.txt", "--json"
    found = json.loads(command("olive-ext", "evaluate", exact, *arguments).stdout)
    timed = ["olive-ext", "PyTorch", *(["Optimum"] if find_spec("optimum") else [])]
    assert found["prompts"] == 2 and all(found["runners"][name]["tokens_per_second"] > 0 for name in timed)
    assert "Optimum" in timed or "not installed" in found["runners"]["Optimum"]["absent"]
    alone = command("olive-ext", "evaluate", exact, "--speed").stdout
    assert "give --reference" in alone and ("Energy was not measured" in alone) != ("J/token" in alone)


def test_rapl_counts_packages_and_survives_a_wrap(tmp_path):
    if Path("C:/").is_absolute():
        pytest.skip("RAPL's names have colons")
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core"), ("intel-rapl:1", "psys")):
        (tmp_path / zone).mkdir()
        for file, value in (("name", name), ("energy_uj", "9000000"), ("max_energy_range_uj", "10000000")):
            (tmp_path / zone / file).write_text(f"{value}\n")
    meter = Meter(rapl_counters(tmp_path))
    for zone in tmp_path.glob("intel*"):
        (zone / "energy_uj").write_text("1500000\n")
    meter.update()
    assert meter.joules == {"RAPL": pytest.approx(2.5)}
