"""The energy counters of NVIDIA cards (NVML) and of processors (RAPL). They count all that the device does."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Counter(NamedTuple):
    source: str
    read: Callable[[], float]
    """In joules."""
    wraps_at: float = float("inf")


def rapl_counters(root: Path = Path("/sys/class/powercap")) -> list[Counter]:
    """One for each package. Most systems let only root read them."""
    found = []
    for zone in sorted(root.glob("intel-rapl:*")):

        def joules(name: str = "energy_uj", zone: Path = zone) -> float:
            return int((zone / name).read_text()) / 1e6

        with suppress(OSError, ValueError):
            if (zone / "name").read_text().startswith("package") and joules() >= 0:
                found.append(Counter("RAPL", joules, joules("max_energy_range_uj")))
    return found


def nvml_counters() -> list[Counter]:
    import pynvml

    found = []
    with suppress(pynvml.NVMLError):  # no driver, or a card from before Volta
        pynvml.nvmlInit()
        for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):

            def joules(handle: object = handle) -> float:
                return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3

            joules()
            found.append(Counter("NVML", joules))
    return found


class Meter:
    def __init__(self, counters: list[Counter]) -> None:
        self._counters, self._last = counters, [counter.read() for counter in counters]
        self.joules = dict.fromkeys((counter.source for counter in counters), 0.0)

    def update(self) -> None:
        """Call it at least every few minutes, since a counter wraps around."""
        for index, counter in enumerate(self._counters):
            now = counter.read()
            self.joules[counter.source] += (now - self._last[index]) % counter.wraps_at
            self._last[index] = now
