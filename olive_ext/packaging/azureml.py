"""An Azure ML managed online endpoint: its scoring script, environment, endpoint and deployment."""

import re
from typing import Any

import yaml

from olive_ext.common.units import GIB
from olive_ext.errors import OliveExtError
from olive_ext.formats.companions import Companion
from olive_ext.packaging.bundle import Bundle, Files
from olive_ext.serve.service import usual_context

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9-]{1,30}[A-Za-z0-9]")
_TIMEOUT_MS = 180_000
"""Azure's most. Its default of 5 s is too short for an answer."""
_IMAGE = "mcr.microsoft.com/azureml/openmpi4.1.0-ubuntu22.04:latest"
# Each with its GPUs, and the GiB of its RAM or of those GPUs together.
_INSTANCES = {
    **{f"Standard_E{cores}s_v3": (0, 8 * cores) for cores in (4, 8, 16, 32)},
    "Standard_NC4as_T4_v3": (1, 16),
    **{f"Standard_NC{24 * gpus}ads_A100_v4": (gpus, 80 * gpus) for gpus in (1, 2, 4)},
}
_HEADROOM = 1.25
_README = """# An Azure ML online endpoint

    az ml online-endpoint create -f endpoint.yml
    az ml online-deployment create -f deployment.yml --all-traffic
    az ml online-endpoint invoke --name {name} --request-file request.json

The endpoint's name must be unique in its region, and your subscription needs quota for the `instance_type`. Azure makes
the key. A request has the fields of TensorRT-LLM's ensemble, or with `messages` those of OpenAI's chat completions. It
cannot `stream`, and must end within 180 seconds.

To try it on this machine, install what `conda.yml` lists and run the line below. It listens on every address.

    azmlinfsrv --entry_script code/score.py --model_dir model --port 5001
"""


def _instance(bundle: Bundle) -> str:
    need = _HEADROOM * bundle.folder.spec.memory(bundle.devices[0].provider, usual_context(bundle.folder)).total / GIB
    suited = [name for name, (gpus, _) in _INSTANCES.items() if gpus >= bundle.gpus and bool(gpus) == bool(bundle.gpus)]
    if not suited:
        raise OliveExtError(f"No known Azure ML instance has {bundle.gpus} GPUs. Split the model into fewer stages.")
    return next((name for name in suited if _INSTANCES[name][1] >= need), suited[-1])


def _endpoint_name(bundle: Bundle, name: str | None) -> str:
    if name is None:
        words = re.findall("[a-z0-9]+", bundle.folder.path.resolve().name.lower())
        return "-".join(["olive", *words])[:32].rstrip("-")
    if not _NAME.fullmatch(name):
        raise OliveExtError(
            f"'{name}' cannot name an endpoint. Use 3 to 32 letters, digits and hyphens, with a letter first "
            "and no hyphen last."
        )
    return name


def azureml_files(bundle: Bundle, name: str | None) -> Files:
    name = _endpoint_name(bundle, name)
    # The server cannot answer a probe while it loads or generates, so the probes outlast both.
    probe = {"initial_delay": 30, "period": 20, "timeout": 10, "failure_threshold": 30}
    packages = ["azureml-inference-server-http~=1.5", *bundle.requirements()]
    documents: dict[str, Any] = {
        "endpoint.yml": {"name": name, "auth_mode": "key"},
        "deployment.yml": {
            "name": "blue",
            "endpoint_name": name,
            "model": {"path": "model"},
            "code_configuration": {"code": "code", "scoring_script": "score.py"},
            "environment": {"image": _IMAGE, "conda_file": "conda.yml"},
            "instance_type": _instance(bundle),
            "instance_count": 1,
            "request_settings": {"request_timeout_ms": _TIMEOUT_MS, "max_concurrent_requests_per_instance": 1},
            "liveness_probe": probe,
            "readiness_probe": dict(probe),
        },
        "conda.yml": {
            "name": "olive-ext",
            "channels": ["conda-forge"],
            "dependencies": ["python=3.14", "pip", {"pip": packages}],
        },
    }
    texts = {file: yaml.safe_dump(document, sort_keys=False) for file, document in documents.items()}
    texts |= {
        "README.md": _README.format(name=name),
        "request.json": '{"text_input": "Once upon a time", "max_tokens": 20}\n',
    }
    return {
        **{file: Companion.of_bytes(text.encode()) for file, text in texts.items()},
        **bundle.code("code", "azureml_entry.py", "score.py"),
        **bundle.model("model"),
    }
