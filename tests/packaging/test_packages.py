"""Packages, and with OLIVE_EXT_TEST_SERVERS=1 the real servers, each installed from the package's own list."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import yaml

from support.servers import events, free_port, running, served
from support.workflows import command, contents, run

real_servers = pytest.mark.skipif(
    sys.platform != "linux" or os.environ.get("OLIVE_EXT_TEST_SERVERS") != "1", reason="it installs a server"
)
GENERATE = "/v2/models/ensemble/generate"
ASK = {"text_input": "The quick 模型", "max_tokens": 24}
REQUESTS = [
    ASK | {"bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2},
    ASK | {"temperature": 0.75, "top_k": 9, "random_seed": 7, "id": "mine", "exclude_input_in_output": True},
    ASK | {"text_input": "fox " * 70, "parameters": {"repetition_penalty": 1.5, "stop_words": ["e", "a"]}},
    ASK | {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]{9}", "min_p": 0.5, "seed": 1},
]
SECRET = "hf_" + "x" * 34


def package(folder, target, *options):
    done = command("olive-ext", "package", folder, "--for", target, "-o", target, *options)
    assert done.returncode == 0, done.stderr
    return Path(target).absolute()


def environment(*installs, python=sys.executable):
    subprocess.run([python, "-m", "venv", "env"], check=True)
    for arguments in installs:
        subprocess.run(["env/bin/pip", "install", "--quiet", "--no-compile", *map(str, arguments)], check=True)
    return Path("env").absolute()


@pytest.mark.parametrize("target", ["triton", "azureml"])
def test_a_package_holds_no_secret_and_no_path(own_llama, target, tmp_path):
    own_llama.edit_config("tokenizer_config.json", token=SECRET, name_or_path=str(tmp_path))
    folder = run("llama_v2_cpu", own_llama.path)
    (folder / ".env").write_text(SECRET)
    first = contents(made := package(folder, target))
    assert contents(package(folder, target)) == first
    everything = b"".join(path.read_bytes() for path in made.rglob("*") if path.is_file())
    assert SECRET.encode() not in everything and tmp_path.name.encode() not in everything
    (folder / "chat_template.jinja").write_text(SECRET)
    assert "access token" in command("olive-ext", "package", folder, "--for", target, "-o", "other").stderr


SCORE_ALONE = """
import json, sys, types
sys.modules["azureml_inference_server_http.api.aml_response"] = types.SimpleNamespace(AMLResponse=None)
sys.modules["fastapi"] = None
import score
score.init()
print(json.dumps(score.run(sys.argv[1])))
assert all(name.partition(".")[0] != "olive_ext" or "azureml" in one.__file__ for name, one in sys.modules.items())
"""


def test_a_package_answers_a_chat_with_its_own_copy_of_the_runtime(quantized):
    made, asked = package(quantized, "azureml"), {"messages": [{"role": "user", "content": "a"}], "n": 2}
    asked |= {"tools": [{"type": "function", "function": {"name": "now"}}], "tool_choice": "required"}
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", SCORE_ALONE, json.dumps(asked)],
        cwd=made / "code",
        env=os.environ | {"AZUREML_MODEL_DIR": str(made / "model"), "PYTHONPATH": libraries},
    )
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in json.loads(printed)["choices"]]
    assert calls == [{"name": "now", "arguments": "{}"}] * 2


def test_refusals(llama):
    folder = run("llama_v2_dml", llama.path)
    before = contents(folder)
    for options, message in (
        (("--for", "triton", "-o", "p"), "no DirectML"),
        (("--for", "triton", "-o", "p", "--provider", "webgpu"), "no Vulkan"),
        (("--for", "triton", "-o", folder, "--provider", "cuda"), "would replace"),
        (("--for", "azureml", "-o", "p", "--provider", "cuda", "--name", "a: b"), "cannot name an endpoint"),
    ):
        done = command("olive-ext", "package", folder, *options)
        assert done.returncode == 1 and message in done.stderr
    assert contents(folder) == before and not Path("p").exists()
    made = package(folder, "azureml", "--provider", "cuda")
    assert "_NC" in yaml.safe_load((made / "deployment.yml").read_bytes())["instance_type"]
    assert "onnxruntime-gpu" in (made / "conda.yml").read_text()


@real_servers
def test_triton_answers_as_our_server_does(quantized):
    made, port = package(quantized, "triton"), free_port()
    python = os.environ.get("TRITON_PYTHON", "python3.12")
    env = environment(["-r", made / "requirements.txt"], ["--no-deps", "nvidia-pytriton==0.7.0"], python=python)
    (libraries,) = env.glob("lib/python3*/site-packages")
    home = libraries / "pytriton/tritonserver"
    stub = shutil.copy(home / "python_backend_stubs/3.12/triton_python_backend_stub", home / "backends/python")
    for program in (Path(stub), home / "bin/tritonserver"):
        program.chmod(0o755)
    paths = {"PATH": f"{env}/bin:{os.environ['PATH']}", "PYTHONPATH": str(libraries)}
    paths["LD_LIBRARY_PATH"] = str((env / "bin/python").resolve().parents[1] / "lib")
    line = [home / "bin/tritonserver", "--model-repository", made, "--backend-directory", home / "backends"]
    line += ["--http-address", "127.0.0.1", "--http-port", port, "--allow-grpc", "false", "--allow-metrics", "false"]
    with running(line, "Started HTTPService", env=os.environ | paths) as (process, _), served(quantized) as ours:
        theirs = f"http://127.0.0.1:{port}"

        def replies(url, ask):
            stream = requests.post(url + GENERATE + "_stream", json=ask | {"stream": True})
            pieces = [event["text_output"] for event in events(stream.text)]
            return requests.post(url + GENERATE, json=ask).json(), list(filter(None, pieces))

        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(lambda ask: replies(theirs, ask), REQUESTS * 2))
        assert found == [replies(ours, ask) for ask in REQUESTS * 2] and len(found[0][1]) > 5
        both = [requests.post(url + GENERATE, json=ASK | {"return_log_probs": True}).json() for url in (theirs, ours)]
        assert both[0]["output_log_probs"] == pytest.approx(both[1]["output_log_probs"])
        for field in ("beam_width", "temprature"):
            assert f"'{field}'" in requests.post(theirs + GENERATE, json=ASK | {field: 3}).json()["error"]
        described = [requests.get(url + "/v2/models/ensemble").json() for url in (theirs, ours)]
        assert described[0]["inputs"] == described[1]["inputs"]
        process.terminate()  # so that it removes its shared memory
        process.wait(60)


ASK_AZURE = """
import json, subprocess, sys, time, urllib.error, urllib.request
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
line = ["azmlinfsrv", "--entry_script", "code/score.py", "--model_dir", sys.argv[1], "--port", "5001"]
server = subprocess.Popen(line, stdout=sys.stderr)
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
def ask(body):
    request = urllib.request.Request("http://127.0.0.1:5001/score", body.encode(), {"Content-Type": "application/json"})
    for _ in range(240):
        try:
            return 200, json.load(direct.open(request))
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)
        except OSError:
            assert server.poll() is None
            time.sleep(0.25)
print(json.dumps([ask(body) for body in sys.argv[2:]]))
"""
LOAD_YAML = """
from azure.ai.ml import load_online_deployment, load_online_endpoint
endpoint, deployment = load_online_endpoint("endpoint.yml"), load_online_deployment("deployment.yml")
assert deployment.endpoint_name == endpoint.name and deployment.environment.conda_file["dependencies"]
print(endpoint.auth_mode, deployment.request_settings.request_timeout_ms, deployment.code_configuration.scoring_script)
"""


@real_servers
def test_azure_answers_as_our_server_does(quantized):
    made = package(quantized, "azureml")
    env = environment([*yaml.safe_load((made / "conda.yml").read_bytes())["dependencies"][-1]["pip"], "azure-ai-ml"])
    inside = {"cwd": made, "env": os.environ | {"PATH": f"{env}/bin:{os.environ['PATH']}:/usr/sbin"}, "text": True}
    # The server binds every address, so it gets a network of its own. It ends with its process namespace.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", env / "bin/python", "-c"]
    assert subprocess.check_output([*apart, LOAD_YAML], **inside).split() == ["key", "180000", "score.py"]
    with served(quantized) as ours:
        expected = [[200, requests.post(ours + GENERATE, json=ask).json()] for ask in REQUESTS]
    shutil.copytree(made / "model", "mounted/model")
    bodies = [*map(json.dumps, REQUESTS), json.dumps(ASK | {"stream": True})]
    for model_dir in (made / "model", Path("mounted").absolute()):
        *found, refused = json.loads(subprocess.check_output([*apart, ASK_AZURE, model_dir, *bodies], **inside))
        assert found == expected and refused[0] == 400 and "'stream'" in refused[1]["error"]
