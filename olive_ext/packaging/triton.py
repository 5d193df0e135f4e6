"""A Triton model repository with one Python model that behaves as TensorRT-LLM's ensemble."""

from collections.abc import Mapping

from olive_ext.formats.companions import Companion
from olive_ext.packaging.bundle import Bundle, Files
from olive_ext.serve.ensemble import INPUTS, LISTS, NAME, OUTPUTS, REQUIRED, VERSION

_README = """# A Triton model repository

Install the requirements into the Python of Triton's Python backend, which must be 3.12, and start Triton here:

    pip install -r requirements.txt
    tritonserver --model-repository . --http-address 127.0.0.1 --allow-grpc false --allow-metrics false
    curl -X POST localhost:8000/v2/models/ensemble/generate -d '{"text_input": "Once upon a time", "max_tokens": 20}'

For a stream, use `generate_stream` and add `"stream": true`. Triton checks no key, so put a proxy that does before any
other address. `ensemble/1/settings.json` names the devices, and may also set `context`, `threads` and `max_batch`.
"""


def _tensors(role: str, kinds: Mapping[str, str]) -> str:
    entries = (
        f'  {{ name: "{name}" data_type: TYPE_{kind.replace("BYTES", "STRING")} dims: [{-1 if name in LISTS else 1}]'
        f"{' optional: true' * (role == 'input' and name not in REQUIRED)} }}"
        for name, kind in kinds.items()
    )
    return f"{role} [\n" + ",\n".join(entries) + "\n]"


def triton_files(bundle: Bundle) -> Files:
    config = [
        f'name: "{NAME}"',
        'backend: "python"',
        "max_batch_size: 0",
        "model_transaction_policy { decoupled: true }",
        "# One instance batches all requests in flight, and chooses its devices itself.",
        "instance_group [{ count: 1 kind: KIND_CPU }]",
        _tensors("input", INPUTS),
        _tensors("output", OUTPUTS),
    ]
    requirements = [*bundle.requirements(), "numpy<2  # NumPy 2 crashes the Python backend of Triton 2.51"]
    texts = {f"{NAME}/config.pbtxt": "\n".join(config) + "\n", "requirements.txt": "\n".join(requirements) + "\n"}
    return {
        **{name: Companion.of_bytes(text.encode()) for name, text in (texts | {"README.md": _README}).items()},
        **bundle.code(f"{NAME}/{VERSION}", "triton_entry.py", "model.py"),
        **bundle.model(f"{NAME}/{VERSION}/built"),
    }
