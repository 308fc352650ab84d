"""Labelled scans, whatever their layout on disk. A dataset holds no voxels."""

from dataclasses import dataclass, field
from pathlib import Path

from pqnet.io.formats import Source
from pqnet.labels import Labels


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Source, ...]
    label: Source | None = None
    patient: str = ""
    annotated: tuple[str, ...] | None = None  # the only classes that were labelled in this case; None is all

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.images if self.label is None else (*self.images, self.label)


@dataclass(frozen=True)
class Dataset:
    folder: Path
    layout: str
    cases: tuple[Case, ...]
    unlabelled: tuple[Case, ...] = ()
    channels: tuple[str, ...] | None = None  # None: to be found from the images
    labels: Labels | None = None  # None: to be found from the label maps
    usual_names: tuple[str, ...] = ()  # of the ids 1, 2, ... in this layout; used if the label maps have just those
    problems: tuple[str, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return self.folder.name
