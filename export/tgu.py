"""A fitted TGU-Net, in FP16: python export/tgu.py FITTED_BUNDLE OUT_BUNDLE"""

import sys
from pathlib import Path

from edge_tad.export.recipes import tgu_bundle

fitted, out = map(Path, sys.argv[1:])
print(tgu_bundle(fitted, out, precision="fp16"))
