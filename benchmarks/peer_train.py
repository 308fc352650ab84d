"""Train nnU-Net for a fixed number of steps on fold `all`. Runs in nnU-Net's environment.

Usage: peer_train.py DATASET CONFIGURATION TRAINER STEPS BATCH REPORT.json
With 0 steps it saves an untrained model, which takes as long to predict with as a trained one.
With batch 0 it keeps the planned batch.
"""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args

EPOCHS = 20  # nnU-Net lowers its learning rate once an epoch


def main() -> None:
    dataset, configuration, name, steps, batch, report = sys.argv[1:]
    torch.set_num_threads(1 if torch.cuda.is_available() else os.cpu_count())
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trainer = get_trainer_from_args(dataset, configuration, "all", name, device=device)
    if int(batch):
        trainer.configuration_manager.configuration["batch_size"] = int(batch)
    trainer.num_epochs = EPOCHS
    trainer.num_iterations_per_epoch = int(steps) // EPOCHS
    trainer.num_val_iterations_per_epoch = 1

    ends = []
    train_step = trainer.train_step

    def timed_step(data):
        result = train_step(data)
        ends.append(time.perf_counter())
        return result

    trainer.train_step = timed_step
    if int(steps):
        trainer.run_training()
    else:
        trainer.on_train_start()
        trainer.on_train_end()
    gaps = sorted(b - a for a, b in pairwise(ends))
    Path(report).write_text(json.dumps({"step_seconds": gaps[len(gaps) // 2] if gaps else None}))


if __name__ == "__main__":
    main()
