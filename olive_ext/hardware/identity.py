"""Which kind of machine a figure was measured on. It holds no host or user name."""

import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import xxhash

from olive_ext.common.units import GIB
from olive_ext.hardware.gpus import find_gpus
from olive_ext.hardware.machine import cores


def _processor() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


@cache
def this_machine() -> dict[str, str]:
    memory = f"{psutil.virtual_memory().total / GIB:.0f} GiB"
    parts = _processor(), f"{cores()} cores", memory, *(gpu.name for gpu in find_gpus()), platform.system()
    return {"id": xxhash.xxh3_64_hexdigest(repr(parts).encode())[:8], "description": ", ".join(parts)}
