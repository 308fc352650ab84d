"""Wall time and peak memory of a whole command, children included."""

import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

GIB = 2**30


def _tree_ram(root: psutil.Process) -> int:
    """Proportional set size, so that pages which workers share count once."""
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def _gpu_bytes() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(int(mib) for mib in subprocess.check_output(query, text=True).split()) * 2**20


def measure(command: list, env: dict[str, str], log: Path) -> dict[str, float]:
    """Run `command` to its end. Its output goes to `log`; a failure raises."""
    idle_gpu = _gpu_bytes()
    ram = gpu = 0
    with log.open("a") as output:
        start = time.perf_counter()
        process = psutil.Popen([str(word) for word in command], env=env, stdout=output, stderr=output)
        while True:
            try:
                # Reading memory maps costs CPU time, so long commands are sampled less often.
                status = process.wait(min(0.5, 0.05 + (time.perf_counter() - start) / 40))
                break
            except psutil.TimeoutExpired:
                ram, gpu = max(ram, _tree_ram(process)), max(gpu, _gpu_bytes() - idle_gpu)
        seconds = time.perf_counter() - start
    if status:
        raise RuntimeError(f"{command[0]} ended with status {status}; see {log}")
    return {"seconds": seconds, "ram_gib": ram / GIB, "gpu_gib": gpu / GIB}
