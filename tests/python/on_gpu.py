"""Run by test_gpu.py, with a CUDA driver: tensors in device memory, from a minimal exporter."""

import ctypes
import math

import numpy as np
import pytest
from support import DIM, HEADS, causal_attention, noise, small_layout

import kvtools as kv
from kvtools import _dlpack

cuda = ctypes.CDLL("libcuda.so.1")


def driver(name, *arguments):
    assert getattr(cuda, name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)) == 0, (
        name
    )


def created(name, *arguments):
    handle = ctypes.c_uint64()
    driver(name, ctypes.byref(handle), *arguments)
    return handle.value


def download(address, shape, dtype=np.float32):
    array = np.empty(shape, dtype)
    driver("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)
    return array


class DeviceArray:
    def __init__(self, array, gpu=0):
        self.shape, self.gpu, self.streams = array.shape, gpu, []
        self.address = created("cuMemAlloc_v2", array.nbytes)
        driver("cuMemcpyHtoD_v2", self.address, array.ctypes.data, array.nbytes)
        driver("cuCtxSynchronize")

    def __del__(self):
        driver("cuMemFree_v2", self.address)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream, max_version):
        self.streams.append(stream)
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return _dlpack.produce(
            self, self.address, self.shape + strides, (2, 32, 1), (2, self.gpu), False, True
        )


class Stream:
    def __init__(self):
        self.cuda_stream = created("cuStreamCreate", 1)


def check_a_pass_on_a_stream(pool, stream):
    host = noise(4, 6, HEADS, DIM)
    queries, keys, values, output = map(DeviceArray, host)
    sequence = pool.create("s")
    with kv.Step(pool, attention=True) as step:
        with step.begin(["s"], [6], stream=stream):
            kv.Attention(step, 0).fused(queries, keys, values, output)
        driver("cuStreamSynchronize", stream.cuda_stream)
        assert queries.streams == output.streams == [stream.cuda_stream]
        np.testing.assert_allclose(
            download(output.address, output.shape), causal_attention(*host[:3]), atol=1e-4
        )
        lengths = step.buffer("sequence_lengths")
        assert lengths.__dlpack_device__() == (2, 0) and download(lengths.address, 1, np.int32) == [6]
        assert np.from_dlpack(step.buffer("sequence_lengths", host=True)) == [6]

    sequence.read(0, queries, output)
    assert output.streams[-1] == 1, "DLPack's number for the legacy default stream"
    np.testing.assert_array_equal(download(output.address, output.shape), host[2])
    plane = kv.tensors.borrow_on(0, "plane", pool.plane(0))
    first_row = plane.address + sequence.pages(0).pages[0] * plane.geometry.strides[0]
    np.testing.assert_array_equal(download(first_row, DIM), host[1, 0, 0])


def check_refusals(pool):
    rows = noise(2, HEADS, DIM)
    for wrong, device in ((rows, "cpu"), (DeviceArray(rows, gpu=1), "cuda:1")):
        with pytest.raises(kv.InvalidError, match=f"value is on the device {device}, and must be on cuda:0"):
            pool["s"].write(0, DeviceArray(rows), wrong)


def check_adoption(stream):
    host = noise(4, 3, 4, HEADS, DIM)
    tensors = [DeviceArray(array) for array in host]
    source, target = (
        kv.AdoptedPool(small_layout(layers=1), {0: kv.LayerArrays(*tensors[i : i + 2])}) for i in (0, 2)
    )
    with (
        source,
        target,
        kv.Server(source, "a"),
        kv.Server(target, "b"),
        kv.Client("a") as a,
        kv.Client("b") as b,
    ):
        assert target.device == "cuda:0"
        target.bind("s", 8, [[0, 2]], stream=stream)
        b.receive(a.offer_blocks("s", 8, [[2, 1]]), into=True)
    host[3, [0, 2]] = host[1, [2, 1]]
    np.testing.assert_array_equal(download(tensors[3].address, host[3].shape), host[3])
    with pytest.raises(
        kv.InvalidError, match="value of layer 0 is on the device cpu, and key of layer 0 on cuda:0"
    ):
        kv.AdoptedPool(small_layout(layers=1), {0: kv.LayerArrays(tensors[0], host[1])})


def main():
    with kv.Pool(small_layout(layers=1), device="cuda:0", tokens=64) as pool:
        driver("cuCtxPushCurrent_v2", created("cuDevicePrimaryCtxRetain", 0))
        stream = Stream()
        check_a_pass_on_a_stream(pool, stream)
        check_refusals(pool)
        check_adoption(stream)
        driver("cuStreamDestroy_v2", stream.cuda_stream)
        created("cuCtxPopCurrent_v2")
        driver("cuDevicePrimaryCtxRelease_v2", 0)
