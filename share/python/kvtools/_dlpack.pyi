from typing import TypeAlias

# The shape, the strides in elements, (code, bits, lanes), the device's type and number, and the flags.
Form: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], int, int, int]

# What keeps the memory alive, the address of the first value, and the form.
Opened: TypeAlias = tuple[object, int, Form]

def consume(capsule: object, /) -> Opened:
    """Takes a legacy or a versioned capsule. BufferError for anything else."""

def exchange(table: object, tensor: object, /) -> Opened | None:
    """Goes through the type's __dlpack_c_exchange_api__, which orders no stream. None if that fails."""

def produce(
    owner: object,
    address: int,
    shape_and_strides: tuple[int, ...],
    dtype: tuple[int, int, int],
    device: tuple[int, int],
    is_read_only: bool,
    is_versioned: bool,
    /,
) -> object:
    """A capsule that keeps `owner` until its consumer is done."""
