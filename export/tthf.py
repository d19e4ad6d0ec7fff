"""TTHF's image encoder, text encoder and temporal branch, in FP16: python export/tthf.py CHECKPOINT OUT_BUNDLE VIDEO"""

import sys
from pathlib import Path

from edge_tad.export.recipes import tthf_bundle

checkpoint, out, video = map(Path, sys.argv[1:])
print(tthf_bundle(checkpoint, out, precision="fp16", videos=[video]))
