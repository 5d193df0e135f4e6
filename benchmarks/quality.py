"""Mean KL divergence of a workflow's model from its checkpoint, in the way of llama-perplexity.

The first 8 windows of 512 tokens of the text are run, and the second half of each is scored.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from measure import arguments, folder_size, measure, row, scratch, script
from synthetic import checkpoint

from olive_ext.units import format_size
from olive_ext.workflow.file import find_workflow, read_workflow

WINDOWS, LENGTH = 8, 512


def onnx_logits(session: onnxruntime.InferenceSession, ids: np.ndarray) -> np.ndarray:
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.shape[1])[None]}
    feed = {
        value.name: known[value.name]
        if value.name in known
        else np.zeros((1, value.shape[1], 0, value.shape[3]), np.float16 if "16" in value.type else np.float32)
        for value in session.get_inputs()
    }
    return session.run(["logits"], feed)[0]


def scored(logits: torch.Tensor) -> torch.Tensor:
    return logits[0, LENGTH // 2 : -1].float().log_softmax(-1)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="135M")
    parser.add_argument("--workflows", nargs="+", default=["llama_v2_dml", "llama_v2_cpu"])
    options = parser.parse_args()
    source = checkpoint(options.model, options.work)
    ids = transformers.AutoTokenizer.from_pretrained(source)(options.text.read_text("utf-8")[:100_000]).input_ids
    windows = np.array(ids[: WINDOWS * LENGTH]).reshape(WINDOWS, 1, LENGTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        reference = [scored(model(torch.from_numpy(window)).logits) for window in windows]
    del model
    row("model", "workflow", "size", "KL")
    row(*["---"] * 4)
    for name in options.workflows:
        workflow = read_workflow(find_workflow(name))
        workflow["passes"]["convert"]["all_logits"] = True
        with scratch(options.work) as folder:
            (folder / "w.json").write_text(json.dumps(workflow))
            measure([script("olive"), "run", "--config", "w.json", "-m", source, "-o", "out"], cwd=folder)
            session = onnxruntime.InferenceSession(folder / "out/model.onnx", providers=["CPUExecutionProvider"])
            divergences = [
                (true.exp() * (true - scored(torch.from_numpy(onnx_logits(session, window))))).sum(-1).mean()
                for window, true in zip(windows, reference, strict=True)
            ]
            del session
            row(options.model, name, format_size(folder_size(folder / "out")), f"{np.mean(divergences):.4f}")


if __name__ == "__main__":
    main()
