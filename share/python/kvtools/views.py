"""libkv's own memory, for other libraries to take by DLPack without a copy."""

from . import _dlpack
from ._handle import Handle
from .errors import UnsupportedError
from .tensors import DL_CPU, DL_CUDA, ELEMENTS, device_name


class View:
    """Pass it to torch.from_dlpack or numpy.from_dlpack. The memory lasts as long as any such tensor.

    On a GPU, exporting orders nothing: use the tensor on the stream that libkv's calls are given.
    """

    def __init__(
        self,
        owner: Handle,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: str,
        gpu: int | None,
        is_read_only: bool = False,
    ) -> None:
        """Made by its owner, inside a `with` of its _use. Strides count bytes."""
        owner._use.hold()
        self._owner = owner
        self._address, self._shape, self._strides, self._dtype = address, shape, strides, dtype
        self._gpu = gpu
        self._is_read_only = is_read_only

    def __del__(self) -> None:
        self._owner._use.release()

    def __reduce__(self) -> str:
        raise TypeError("a View cannot be copied or pickled")

    @property
    def address(self) -> int:
        return self._address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._strides

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def device(self) -> str:
        return device_name(self._gpu)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype} {list(self.shape)} on {self.device}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DL_CPU, 0) if self._gpu is None else (DL_CUDA, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"a view is exported only as it lies, on {self.device}; copy the result")
        element = ELEMENTS[self._dtype]
        width = element[1] // 8
        if any(stride % width for stride in self._strides):
            raise UnsupportedError(
                f"DLPack cannot express strides of {self._strides} bytes for {self._dtype}"
            )
        numbers = self._shape + tuple(stride // width for stride in self._strides)
        is_versioned = max_version is not None and max_version[0] >= 1
        return _dlpack.produce(
            self, self._address, numbers, element, device, self._is_read_only, is_versioned
        )
