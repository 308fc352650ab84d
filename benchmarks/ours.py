"""pqnet's side of each row, through its commands."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from measure import measure


class Ours:
    def __init__(self, work: Path, name: str):
        """Each `name` is a workspace of its own."""
        self.work, self.home = work, work / "pqnet" / name
        self.env = os.environ | {"PQNET_HOME": str(self.home)}

    def run(self, *words) -> dict:
        return self.python("-m", "pqnet", *words)

    def python(self, *words) -> dict:
        return measure([sys.executable, *words], self.env, self.work / "pqnet.log")

    def plan(self) -> dict:
        return json.loads(next(self.home.glob("preprocessed/*/plan_*.json")).read_text())

    def _spacing(self) -> dict:
        return {"spacing": self.plan()["preprocessing"]["spacing_mm"]}

    def _file(self, fold: int | str, name: str) -> str:
        return next(self.home.glob(f"results/*/*/fold_{fold}/{name}")).read_text()

    def _log(self, fold: int | str) -> list[dict]:
        return [json.loads(line) for line in self._file(fold, "log.jsonl").splitlines()]

    def preprocess(self, dataset: Path, *words, settings: dict | None = None) -> dict:
        shutil.rmtree(self.home, ignore_errors=True)
        changes = [f"--set={name}={json.dumps(value)}" for name, value in (settings or {}).items()]
        return self.run("plan", "-d", dataset, *words, *changes) | self._spacing()

    def train(self, *words) -> dict:
        """On fold `all`. The step time includes sampling and augmentation."""
        result = self.run("train", "all", "--overwrite", *words)
        log = self._log("all")
        warm, last = log[len(log) // 5], log[-1]
        step = (last["seconds"] - warm["seconds"]) / max(last["step"] - warm["step"], 1)
        return (
            result
            | {"step_seconds": step, "first_step_seconds": log[0]["seconds"], "steps": last["step"]}
            | self._spacing()
        )

    def validate(self, folds: Sequence[int], *words) -> dict:
        result = self.run("train", *folds, "--set=training.checks=0", *words)
        by_fold = [json.loads(self._file(n, "validation/summary.json"))["foreground_mean"]["Dice"] for n in folds]
        steps = fmean(self._log(n)[-1]["step"] for n in folds)
        return result | {"dice": fmean(by_fold), "by_fold": by_fold, "steps": steps} | self._spacing()

    def predict(self, images: Path, *words) -> dict:
        shutil.rmtree(self.masks, ignore_errors=True)
        return self.run("predict", "-i", images, "-o", self.masks, *words) | self._spacing()

    def api(self, setup: str, call: str) -> dict:
        """Time `call` alone, in a process that has imported pqnet and run `setup`."""
        timing = self.work / "api_seconds"
        code = f"import pqnet, time\n{setup}\nstart = time.perf_counter()\n{call}\n"
        result = self.python("-c", code + f"open({str(timing)!r}, 'w').write(str(time.perf_counter() - start))")
        return result | {"seconds": float(timing.read_text())}

    @property
    def masks(self) -> Path:
        return self.home / "segs"
