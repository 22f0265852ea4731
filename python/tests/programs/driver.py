"""Calls the simulator's driver, as another CUDA library would."""

import ctypes
import os

import numpy as np

driver = ctypes.CDLL(os.environ["EINFUSE_LIBCUDA"])


def call(name, *arguments):
    assert getattr(driver, name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)) == 0, name


def create(name, *arguments):
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def count(name):
    result = ctypes.c_uint64()
    call("einfuseSimulatorCount", name.encode(), ctypes.byref(result))
    return result.value


def download(address, length, stream=None):
    values = np.empty(length, np.float32)
    call("cuMemcpyDtoHAsync_v2", values.ctypes.data, address, values.nbytes, stream)
    call("cuStreamSynchronize", stream)
    return values


def fall_behind():
    """From now on, the device has never caught up when it is asked."""
    call("einfuseSimulatorSet", b"LAG", b"1000000")
