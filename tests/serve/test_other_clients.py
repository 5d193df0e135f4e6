"""An agent library and an evaluation harness, where they are installed."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from subprocess import run as run_program

import pytest
import torch
import transformers

from support import checkpoints
from support.servers import served
from support.workflows import run

pytestmark = pytest.mark.slow


def test_a_langchain_agent():
    agents, models = pytest.importorskip("langchain.agents"), pytest.importorskip("langchain_openai")
    folder = run("llama_v2_cpu", checkpoints.from_hub("ibm-granite/granite-4.0-350m", "*.jinja", "*.safetensors"))
    asked = []

    def temperature(city: str) -> str:
        """The current temperature in a city."""
        asked.append(city)
        return {"Paris": "17 degrees", "Rome": "29 degrees"}[city]

    with served(folder, "--name", "granite", "--max-batch", 1) as url:
        for options in ({"streaming": True}, {"use_responses_api": True}):
            model = models.ChatOpenAI(model="granite", base_url=f"{url}/v1", api_key="none", temperature=0, **options)
            state = agents.create_agent(model, [temperature]).invoke(
                {"messages": "How warm is it in Paris and in Rome?"}
            )
            assert "17" in state["messages"][-1].text and "29" in state["messages"][-1].text
    assert sorted(asked) == ["Paris", "Paris", "Rome", "Rome"]


@pytest.mark.skipif(not find_spec("lm_eval"), reason="lm-eval is not installed")
def test_lm_eval_scores_as_transformers_does(long_llama, exact):
    rows = [{"text": text, "options": ["fox jumps", "模型", "dog"], "right": 0} for text in ("The quick brown", "lazy")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "right"},
        "write": {"output_type": "generate_until", "doc_to_target": "text", "generation_kwargs": {"max_gen_toks": 6}},
    }
    for name, task in tasks.items():
        Path(f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text", **common, **task}))
    with served(exact) as url:
        line = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "3", "--log_samples"]
        line += ["--model_args", f"model=model,base_url={url}/v1/completions,tokenizer_backend=remote,max_length=640"]
        line += ["--tasks", "choose.yaml,write.yaml", "--output_path", "results"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("HF_DATASETS_CACHE", str(Path("datasets").absolute()))
            done = run_program(line, capture_output=True, text=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]

    def samples(name):
        return map(json.loads, next(Path("results").rglob(f"samples_{name}*")).read_text("utf-8").splitlines())

    encode = transformers.AutoTokenizer.from_pretrained(long_llama.path).encode
    for row, sample in zip(rows, samples("choose"), strict=True):
        for option, (found, _) in zip(row["options"], sample["filtered_resps"], strict=True):
            ids, start = torch.tensor(encode(f"{row['text']} {option}")), len(encode(row["text"]))
            scores = long_llama.model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            assert float(found) == pytest.approx(scores[start - 1 :].sum().item(), abs=1e-2)
    assert all(sample["filtered_resps"][0] for sample in samples("write"))
