"""YOLO11 in calibrated INT8: python export/yolo.py yolo11n.pt OUT.onnx VIDEO"""

import sys
from pathlib import Path

from edge_tad.export.yolo import export_yolo

checkpoint, out, video = map(Path, sys.argv[1:])
print(export_yolo(checkpoint, [video], (640, 384), "int8", out))
