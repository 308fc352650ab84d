"""MINC and FreeSurfer's MGH, which are read only; their masks are written as NIfTI."""

import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from pqnet.limits import check_size
from pqnet.volume import Volume


def read(path: Path, as_labels: bool) -> Volume:
    image: Any = nib.load(path)
    time_first = path.suffix.lower() == ".mnc"
    shape = image.shape[-3:] if time_first else image.shape[:3]
    check_size(shape, math.prod(image.shape) // math.prod(shape))
    array = image.get_fdata(dtype=np.float32)
    array = array.reshape(-1, *shape) if time_first else np.moveaxis(array.reshape(*shape, -1), -1, 0)
    return Volume(array, np.array(image.affine, float))
