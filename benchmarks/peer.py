"""nnU-Net's side of each row."""

import json
import os
import shutil
from pathlib import Path

from measure import measure

PLAIN, NO_MIRRORING = "nnUNetTrainer", "nnUNetTrainerNoMirroring"


class Peer:
    def __init__(self, environment: Path, work: Path, device: str):
        self.bin, self.work, self.device = environment / "bin", work, device
        self.cores = os.cpu_count()
        self.env = os.environ | {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
        self.env["nnUNet_n_proc_DA"] = str(max(1, self.cores - 2))

    def _run(self, program: str, *words) -> dict:
        return measure([self.bin / program, *words], self.env, self.work / "nnunet.log")

    def plan(self, dataset: str, configuration: str, plans: str = "nnUNetPlans") -> dict:
        return json.loads((self.work / "preprocessed" / dataset / f"{plans}.json").read_text())["configurations"][
            configuration
        ]

    def preprocess(self, dataset: str, configuration: str, torch_resampler: bool = False) -> dict:
        workers = min(self.cores, 8)
        planner = ["-pl", "nnUNetPlanner_torchres"] if torch_resampler else []
        words = ["-d", int(dataset[7:10]), "-c", configuration, "-np", workers, "-npfp", workers, "--clean", *planner]
        result = self._run("nnUNetv2_plan_and_preprocess", *words)
        plan = self.plan(dataset, configuration, "nnUNetPlans_torchres" if torch_resampler else "nnUNetPlans")
        return result | {"spacing": plan["spacing"]}

    def train(self, dataset: str, configuration: str, trainer: str, steps: int, batch: int) -> dict:
        report = self.work / "peer_steps.json"
        script = Path(__file__).with_name("peer_train.py")
        result = self._run("python", script, dataset, configuration, trainer, steps, batch, report)
        plan = self.plan(dataset, configuration)
        sizes = {"patch": plan["patch_size"], "batch": batch or plan["batch_size"], "steps": steps}
        return result | json.loads(report.read_text()) | sizes | {"spacing": plan["spacing"]}

    def predict(self, dataset: str, configuration: str, trainer: str, images: Path, output: Path) -> dict:
        shutil.rmtree(output, ignore_errors=True)
        workers = 1 if self.cores <= 2 else 3
        words = ["-d", dataset, "-c", configuration, "-tr", trainer, "-f", "all", "-i", images, "-o", output]
        words += ["--disable_tta", "-device", self.device, "-npp", workers, "-nps", workers]
        return self._run("nnUNetv2_predict", *words) | {"spacing": self.plan(dataset, configuration)["spacing"]}
