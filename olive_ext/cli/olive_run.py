"""The stock `olive run` command. A workflow without a streaming pass is handed to Olive untouched."""

import argparse
import sys
from typing import Any

from olive_ext.cli.build_process import run_and_exit
from olive_ext.cli.failures import FAILED, complain, exit_code_of
from olive_ext.common.process import own_process
from olive_ext.errors import OliveExtError
from olive_ext.workflow.file import find_workflow, read_workflow, uses_streaming


def _stock() -> Any:
    from olive.cli.launcher import main as olive_main

    return olive_main()


def main() -> Any:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--run-config", "--config", dest="config")
    parser.add_argument("-m", "--model_name_or_path", dest="model")
    parser.add_argument("-o", "--output_path", dest="output")
    parser.add_argument("-a", "--adapter_path", dest="adapter")
    parser.add_argument("-t", "--task")
    parser.add_argument("--log_level", type=int)
    parser.add_argument("--disable_telemetry", "--trust_remote_code", dest="moot", action="store_true")
    try:
        parsed, others = parser.parse_known_args(sys.argv[2:])
    except argparse.ArgumentError:
        return _stock()
    overrides = vars(parsed)
    name, _ = overrides.pop("config"), overrides.pop("moot")
    if name is None or {"-h", "--help"} & set(others):
        return _stock()
    try:
        ours = uses_streaming(read_workflow(find_workflow(name)))
    except (OliveExtError, OSError) as error:
        complain(str(error))
        return FAILED
    if not ours:
        return _stock()
    own_process()
    if others:  # Olive parses its rarer flags itself, and then calls the engine that the hook has put in place
        return exit_code_of(_stock, debug=parsed.log_level == 0)
    run_and_exit(name, overrides, debug=parsed.log_level == 0)
