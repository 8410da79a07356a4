"""Takes steps through the native module's CUDA entry, with raw pointers and no torch, and prints what they left."""

import ctypes
import json
import struct
from unittest.mock import Mock

from recipe_optim import _native

ELEMENTS, SCALE = 1001, 8.0
RECIPE = f"""
optimizer = {{ rule = "sgd", lr = 0.5, momentum = 0.5 }}
scaler = {{ init = {SCALE} }}
clip = {{ rule = "value" }}
"""
cuda = ctypes.CDLL("libcuda.so.1")
cuda.simCudaCount.restype = ctypes.c_uint64


def call(name, *arguments):
    assert getattr(cuda, name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)) == 0, name


def upload(kind, values):
    data, address = struct.pack(f"{len(values)}{kind}", *values), ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), len(data))
    call("cuMemcpyHtoDAsync_v2", address, data, len(data), 0)
    return address.value


def download(kind, address, count):
    data = ctypes.create_string_buffer(count * struct.calcsize(kind))
    call("cuMemcpyDtoHAsync_v2", data, address, len(data), 0)
    return struct.unpack(f"{count}{kind}", data)


def counters():
    return [cuda.simCudaCount(name) for name in (b"launches", b"syncs", b"allocations")]


def main():
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    recipe = _native.Recipe.parse(RECIPE)
    spec = {"label": "w", "names": ["w"], "shape": [ELEMENTS], "dtype": "fp32", "grad_dtype": "fp16"}
    specs = [spec | {"group": 0, "shard": None, "copies": 1}]
    names = recipe.layout([[]], specs, None)["variables"]
    variables = upload("d", [SCALE * (name == "scale") for name in names] + [0] * len(names) * _native.HISTORY)

    def lend(is_variables, size):
        return variables if is_variables else upload("B", bytes(size))

    step, tensors = _native.Step(recipe, [[]], False, specs, None, 0, lend, None), _native.Tensors(1, ())
    weight, momentum = upload("f", [1] * ELEMENTS), upload("f", [0] * ELEMENTS)
    step.point(0, [momentum])
    for last in (2, float("inf"), 16):
        tensors.lend(0, weight, upload("e", [2] * (ELEMENTS - 1) + [last]))
        before = counters()
        step.run(tensors, 0, 1)
        calls = [now - then for now, then in zip(counters(), before, strict=True)]
    run = dict(zip(names, download("d", variables, len(names)), strict=True))
    found = {"weights": download("f", weight, ELEMENTS), "run": run, "calls": calls}
    print(json.dumps(found | {"without_gradient": without_gradient(recipe, spec, variables, weight, momentum)}))


def without_gradient(recipe, spec, variables, weight, momentum):
    """The sizes that a rank borrows in a step that needs zeros for its gradient, and the allocations of its own."""
    specs, lent = [spec | {"group": 0, "shard": [0, ELEMENTS], "copies": 1}], []

    def lend(is_variables, size):
        if not is_variables:
            lent.append((upload("B", bytes(size)), size))
        return variables if is_variables else lent[-1][0]

    ranks = (0, 1, Mock(), None, [Mock(data_ptr=lambda: lent[0][0])])
    step, tensors = _native.Step(recipe, [[]], False, specs, None, 0, lend, ranks), _native.Tensors(1, ())
    step.point(0, [momentum])
    tensors.lend(0, weight, 0)
    before = counters()[2]
    step.run(tensors, 0, 1)
    return [size for _, size in lent[1:]], counters()[2] - before - len(lent[1:])


if __name__ == "__main__":
    main()
