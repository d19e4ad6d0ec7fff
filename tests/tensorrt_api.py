"""Prints each use of TensorRT that one version's real bindings would not take. They import against empty libraries."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

# What the bindings call a parameter that takes each of our arguments.
TAKES = {"int": "int|Int|Index", "bytes": "buffer|Buffer", "tuple": "tuple|Dims", "Logger": "ILogger"}


def imported(folder):
    def tool(*arguments):
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    library = folder / "tensorrt_bindings/tensorrt.so"
    symbols = re.findall(r" U ((?:create|get|init)\w+)$", tool("nm", "-D", "--undefined-only", library), re.MULTILINE)
    Path("empty.c").write_text("".join(f"long {symbol}(void) {{ return 0; }}\n" for symbol in symbols))
    for name in re.findall(r"\[(libnv.*)\]", tool("readelf", "-d", library)):
        tool("gcc", "-shared", "-fPIC", "empty.c", f"-Wl,-soname,{name}", "-o", name)
        ctypes.CDLL(f"./{name}")
    sys.path.insert(0, str(folder))
    return __import__("tensorrt_bindings")


def accepts(signature, types):
    parameters = re.findall(r", \w+: (.*?)(?=, \w+: |\) ->)", signature)
    required = sum(" = " not in parameter for parameter in parameters)
    matching = (re.search(TAKES.get(kind, kind), taken) for kind, taken in zip(types, parameters, strict=False))
    return required <= len(types) <= len(parameters) and all(matching)


trt = imported(Path(sys.argv[1]))
for owner, name, types in json.loads(Path(sys.argv[2]).read_text()):
    found = getattr(getattr(trt, owner), name)
    if types is not None and not any(
        accepts(line, types) for line in found.__doc__.splitlines() if f"{name}(self" in line
    ):
        print(owner, name, types)
assert trt.BuilderFlag.TF32 is not None and trt.Logger.ERROR is not None
assert int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) >= 0
assert [trt.DataType.FLOAT.name, trt.DataType.HALF.name] == ["FLOAT", "HALF"]
assert tuple(trt.Dims((1, 2))) == (1, 2) and "buffer" in trt.IHostMemory.__doc__.lower()
