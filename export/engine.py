"""This GPU's TensorRT engines for a bundle, built into the cache: python export/engine.py BUNDLE"""

import sys

from edge_tad import Detector

print(*Detector.load(sys.argv[1], backend="tensorrt").networks, sep="\n")
