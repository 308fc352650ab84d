"""Write pictures of what a network sees in some scans."""

from pathlib import Path

from pqnet.console import say
from pqnet.errors import PqnetError, Problems, about
from pqnet.inference.predictor import Predictor
from pqnet.io.discovery import find_inputs
from pqnet.io.loading import read_scan
from pqnet.io.overlays import save_figure
from pqnet.reporting.explanation import explain_scan


def explain(predictor: Predictor, source: Path, output: Path) -> None:
    cases, problems = find_inputs(source, len(predictor.model.plan.channels), [output])
    for case, sources in cases.items():
        try:
            with about(case):
                scan = predictor.accepted(read_scan(sources))
                for member in predictor.members:
                    for name, figure in explain_scan(member, scan).items():
                        path = output / f"{case}_{member.plan.configuration}_{name}.png"
                        save_figure(path, figure)
                        say(f"Wrote {path}")
        except PqnetError as error:
            problems.append(str(error))
    if problems:
        raise Problems(str(source), problems)
