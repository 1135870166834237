"""Describes arrays of any framework to the compiled library, without copying them."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy, PyTorch or JAX array; for masks and indices, also whatever NumPy can read."""

Inputs: TypeAlias = tuple[Array, Array, Array, Array, Array]
"""q, k, v, bias and sinks, of which the last two may be None; or their gradients."""

Descriptor: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...], Any]
"""Address, code, shape, strides in elements, and the object that owns the memory.

The code is an index in DTYPES, plus GPU_STEP times one more than the index of the array's GPU.
"""

GPU_STEP = 256

# In the order of the C++ enumeration DType.
DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)

_codes: dict[Any, int] = {}  # By the framework's own dtype object, whose name is slow to get.


def is_tensor(value: object) -> bool:
    """Whether this is a PyTorch tensor. It can't be one unless PyTorch has been imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    """Whether this is a JAX array, or a tracer that stands for one."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_tracer(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def is_plain_tensor(value: Array) -> bool:
    """Whether this is a strided PyTorch tensor, and of no subclass."""
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.layout is torch.strided


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def as_traceable(value: Array) -> Array:
    """Under torch.compile, which can't follow `to_numpy`, turns lists and arrays into tensors."""
    if not is_compiling() or is_tensor(value):
        return value
    torch = sys.modules["torch"]
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    return torch.tensor(value, device="cpu") if isinstance(value, list | tuple | int) else value


def describe(array: Array, argument: str) -> Descriptor:
    torch = None if type(array) is np.ndarray else sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return describe_tensor(array, argument)
    return _describe_numpy(to_numpy(array, argument), argument)


def describe_optional(array: Array | None, argument: str) -> Descriptor | None:
    return None if array is None else describe(array, argument)


def describe_inputs(
    inputs: Inputs, read: Callable[[Array, str], Descriptor] = describe
) -> tuple[Descriptor, Descriptor, Descriptor, Descriptor | None, Descriptor | None]:
    q, k, v, bias, sinks = inputs
    return (
        read(q, "q"),
        read(k, "k"),
        read(v, "v"),
        None if bias is None else read(bias, "bias"),
        None if sinks is None else read(sinks, "sinks"),
    )


def describe_blank(array: Array, argument: str, entry: int = 0) -> Descriptor:
    """Stands in for an array without values. The entry, 0 or -1, reads alike at every width."""
    code = _dtype_code(array.dtype, argument)
    owner = np.array(0 if DTYPES[code].startswith("uint") else entry, np.int64)
    return owner.ctypes.data, code, tuple(array.shape), (0,) * array.ndim, owner


def to_host(array: Array) -> Array:
    """Waits for a GPU that holds the array, and copies it. Its expanded axes stay so."""
    if not (is_tensor(array) and array.is_cuda):
        return array
    distinct = array[tuple(slice(None if stride else 1) for stride in array.stride())]
    return distinct.cpu().expand(array.shape)


def describe_on_host(array: Array, argument: str) -> Descriptor:
    address, code, shape, strides, owner = describe(to_host(array), argument)
    return address, code % GPU_STEP, shape, strides, owner


def describe_tensor(tensor: Array, argument: str) -> Descriptor:
    if tensor.is_neg():  # A lazily negated view holds the opposite of its values.
        tensor = tensor.resolve_neg()
    code = _codes.get(tensor.dtype) or _dtype_code(tensor.dtype, argument)
    if not tensor.is_cpu:
        if not tensor.is_cuda or sys.modules["torch"].version.hip:
            raise ValueError(
                f"{argument} is on device '{tensor.device}'; expected the CPU or an NVIDIA GPU. "
                "Move it with .to()."
            )
        code += GPU_STEP * (1 + tensor.get_device())
    try:
        return tensor.data_ptr(), code, tensor.shape, tensor.stride(), tensor
    except RuntimeError as error:
        raise TypeError(
            f"{argument} is a {type(tensor).__name__} of layout {tensor.layout} with no plain "
            "memory to read; expected an ordinary strided tensor."
        ) from error


def to_numpy(value: object, argument: str) -> NDArray[Any]:
    """Copies only what the library can't address: lists, and swapped or unaligned bytes."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{argument} is a NumPy masked array; expected a plain one. See .filled().")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} can't be read as an array: {error}") from error
    if not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def _describe_numpy(array: NDArray[Any], argument: str) -> Descriptor:
    code = _codes.get(array.dtype) or _dtype_code(array.dtype, argument)
    strides = tuple([stride // array.itemsize for stride in array.strides])
    return array.__array_interface__["data"][0], code, array.shape, strides, array


def _dtype_code(dtype: object, argument: str) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TypeError(
            f"{argument} has dtype {name}; expected float32, bfloat16, float16 or float64, or for "
            "masks and indices also bool or integers."
        )
    _codes[dtype] = DTYPES.index(name)
    return _codes[dtype]
