"""Two of Olive's published recipes, stock and migrated: time, memory, size and KL divergence."""

import json
import subprocess
import sys
from pathlib import Path

from measure import arguments, folder_size, measure, read_through, row, scratch, script
from synthetic import checkpoint

from olive_ext.common.units import format_size

_WINDOW = 512
_BUILDER = {"type": "ModelBuilder", "precision": "int4"}
_GROUPS = {"bits": 4, "sym": False, "group_size": 32}
RECIPES = {
    "ModelBuilder": [_BUILDER],
    "gptq": [
        {"type": "SelectiveMixedPrecision", "algorithm": "k_quant_down"},
        {"type": "gptq", "lm_head": True, "data_config": "text", **_GROUPS},
        _BUILDER,
    ],
}


def recipe(name: str, source: Path, text: Path, tokens: int) -> dict:
    """The published ones download WikiText-2's training text, and take 262,144 tokens of it."""
    data = {
        "name": "text",
        "type": "HuggingfaceContainer",
        "load_dataset_config": {"data_name": "text", "split": "train", "data_files": str(text)},
        "pre_process_data_config": {
            "add_special_tokens": False,
            "max_seq_len": _WINDOW,
            "max_samples": tokens // _WINDOW,
        },
    }
    return {
        "input_model": {"type": "HfModel", "model_path": str(source)},
        "data_configs": [data] if name == "gptq" else [],
        "passes": {f"pass{index}": entry for index, entry in enumerate(RECIPES[name])},
        "output_dir": "out",
    }


def divergence(folder: Path, source: Path, text: Path, work: Path) -> str:
    line = [script("olive-ext"), "evaluate", folder, "--reference", source, "--text", text, "--json"]
    done = subprocess.run(line, cwd=work, capture_output=True, text=True)
    return "{value:.3f} ± {error:.3f}".format(**json.loads(done.stdout)["kl"]) if not done.returncode else done.stderr


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("calibration_text", type=Path)
    parser.add_argument("evaluation_text", type=Path)
    parser.add_argument("--python", default=sys.executable, help="one with datasets and GenAI 0.14.1, for both sides")
    parser.add_argument("--model", default="1.7B")
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES))
    parser.add_argument("--tokens", type=int, default=262_144, help="that the stock recipe calibrates on")
    options = parser.parse_args()
    source, work = checkpoint(options.model, options.work).absolute(), options.work.absolute()
    for name in options.recipes:
        for side in ("stock", "migrated"):
            with scratch(work) as folder:
                document = recipe(name, source, options.calibration_text.absolute(), options.tokens)
                (folder / "stock.json").write_text(json.dumps(document))
                commands = [[options.python, "-m", "olive", "run", "--config", "stock.json"]]
                if side == "migrated":
                    ours = [options.python, "-m", "olive_ext"]
                    commands = [[*ours, "migrate", "stock.json", "-o", "new.json"], [*ours, "run", "new.json"]]
                read_through(source)
                result, built = measure(*commands, cwd=folder), next((folder / "out").rglob("model.onnx"), None)
                cells = [] if built is None else [format_size(folder_size(built.parent))]
                cells += [divergence(built.parent, source, options.evaluation_text.absolute(), work)] if built else []
                row(options.model, name, side, result, *cells)


if __name__ == "__main__":
    main()
