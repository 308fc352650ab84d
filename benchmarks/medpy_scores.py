"""Score one mask with MedPy. Usage: medpy_scores.py REFERENCE PREDICTION"""

import sys

import nibabel as nib
import numpy as np
from medpy.metric import binary

if __name__ == "__main__":
    images = [nib.load(path) for path in sys.argv[1:]]
    truth, guess = (np.asanyarray(image.dataobj) for image in images)
    spacing = images[0].header.get_zooms()
    for value in np.intersect1d(truth, guess)[1:]:
        a, b = guess == value, truth == value
        print(value, binary.dc(a, b), binary.jc(a, b), binary.hd95(a, b, spacing), binary.assd(a, b, spacing))
