"""What goes in and comes out, and that it is neither copied nor kept."""

import array
import ctypes
import mmap
import weakref

import numpy as np
import pytest
from rig import LENT, address_of, begin, pair, pattern

import tagwire


class Tensor:
    """Has DLPack and no buffer protocol, as PyTorch's tensors do."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return (self.device, 0)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class CudaArray:
    __cuda_array_interface__ = {}


MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


async def test_every_kind_of_buffer_and_tensor_goes_in():
    a, b, _ = await pair()
    mapped = mmap.mmap(-1, 48)
    mapped.write(MATRIX.tobytes())
    for data, expected in [
        *((kind(MATRIX), MATRIX) for kind in (bytearray, memoryview, Tensor, OldTensor)),
        (mapped, MATRIX),
        (array.array("f", range(12)), MATRIX),
        ((ctypes.c_float * 12)(*range(12)), MATRIX),
        (Tensor(MATRIX[1:]), MATRIX[1:]),
        (Tensor(MATRIX[:1, None, :]), MATRIX[0]),
        (Tensor(np.array(5)), np.array(5)),
        (Tensor(MATRIX[:0].T), MATRIX[:0]),
        (np.array(5), np.array(5)),
        (np.ones(2, [("Offset", "i4")]), np.ones(2, "i4")),
    ]:
        await a.send(1, data)
        assert bytes(await b.recv(1)) == expected.tobytes()


@pytest.mark.parametrize(
    ("data", "error", "text"),
    [
        (MATRIX.T, ValueError, "not contiguous"),
        (MATRIX[:, ::2], ValueError, "not contiguous"),
        (Tensor(MATRIX.T), ValueError, "not contiguous"),
        (OldTensor(MATRIX[0, ::-1]), ValueError, "not contiguous"),
        (Tensor(MATRIX, device=2), ValueError, "on a GPU"),
        (CudaArray(), ValueError, "on a GPU"),
        (np.array([None]), TypeError, "Python objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), TypeError, "Python objects"),
        ("text", TypeError, "encode it"),
        ([1, 2], TypeError, "not list"),
    ],
)
async def test_what_cannot_be_sent_is_a_clear_error(data, error, text):
    a, b, _ = await pair()
    for use in (a.send, b.recv_into):
        with pytest.raises(error, match=text):
            await use(1, data)


async def test_read_only_memory_is_never_written():
    _, b, worker = await pair()
    locked = np.zeros(8, np.uint8)
    locked.flags.writeable = False
    for memory in (bytes(8), locked, Tensor(locked)):
        region = await worker.expose(memory, tagwire.Access.READ)
        for use, arguments in [
            (b.recv_into, (1, memory)),
            (b.get_into, (region.key, 0, memory)),
            (worker.register, (memory,)),
            (worker.expose, (memory, tagwire.Access.WRITE)),
            (region.write, (0, b"x")),
            (region.atomic_u64, (0,)),
            (b.recv_into_region, (1, region, range(8))),
            (b.get_into, (region.key, 0, region)),
            (b.get_many_into, (region.key, region, [])),
        ]:
            with pytest.raises(tagwire.InvalidInputError, match="read-only"):
                use(*arguments)


@pytest.mark.parametrize("wrap", [np.asarray, Tensor, OldTensor])
async def test_a_long_payload_is_read_where_it_lies(transport, wrap):
    a, b, _ = await pair(receive_budget="64 KiB")
    data = np.zeros(4 << 20, np.uint8)
    sending = await begin(a.send(1, wrap(data)))
    # The send has not returned, so this is a mistake. It shows that no copy was made.
    data[:] = 7
    room = np.zeros_like(data)
    await b.recv_into(1, wrap(room))
    await sending
    assert (room == 7).all()
    # Only what a read takes along with a header is copied.
    assert a.counters().bytes_copied + b.counters().bytes_copied < len(data) / 8


async def test_what_is_received_is_writable_and_outlasts_its_message():
    a, b, _ = await pair()
    for size in (8, 1000, 2 << 20):
        await a.send(1, pattern(size))
        message = await b.recv(1)
        received = np.frombuffer(message, np.uint8)
        assert address_of(message.into_buffer()) == received.ctypes.data
        assert received.ctypes.data % 64 == 0
        received += 1
        assert message == pattern(size) + 1
        del message
        await a.send(1, pattern(size, 1))
        await b.recv(1)
        assert np.array_equal(received, pattern(size) + 1)


async def test_memory_is_free_again_when_an_operation_returns(transport):
    a, b, worker = await pair()
    region = await worker.expose(bytearray(4 * LENT), tagwire.Access.READ | tagwire.Access.WRITE)
    data = bytearray(2 * LENT)
    for _ in range(20):
        await a.send(1, data)
        data.append(0)  # It raises BufferError while a view is out.
        await b.recv_into(1, data)
        data.append(0)
        await a.put(region.key, 0, data)
        data.append(0)
        await a.get_into(region.key, 0, data)
        data.append(0)
        async with worker.expose(data, tagwire.Access.WRITE):
            with pytest.raises(BufferError):
                data.append(0)
        data.append(0)


async def test_memory_is_free_again_when_a_poll_comes_just_as_a_get_ends(monkeypatch):
    """tagwire's thread is stopped at that moment only if the cores are busy, as with the other runners."""
    monkeypatch.setenv("TAGWIRE_TRANSPORTS", "tcp")
    a, _b, worker = await pair()
    region = await worker.expose(bytearray(2 * LENT), tagwire.Access.READ)
    for _ in range(2000):
        data = bytearray(2 * LENT)
        getting = a.get_into(region.key, 0, data)
        operation = getting.cr_frame.f_locals["operation"]
        while operation.poll() is operation:
            pass
        getting.close()
        del getting, operation
        data.append(0)  # It raises BufferError while a view is out.


async def test_a_tensor_is_released():
    a, b, _ = await pair()
    for kind in (Tensor, OldTensor):
        data = pattern(LENT)
        alive = weakref.ref(data)
        await a.send(1, kind(data))
        del data
        assert alive() is None
        assert len(await b.recv(1)) == LENT


async def test_alloc_gives_zeros_and_register_the_same_memory():
    worker = tagwire.worker()
    for size in (0, 100, 8 << 20):
        buffer = await worker.alloc(size)
        assert buffer == bytes(size) and not memoryview(buffer).readonly
    data = pattern(4096)
    assert address_of(await worker.register(data)) == data.ctypes.data
    with pytest.raises(tagwire.ExhaustedError):
        await worker.alloc(1 << 60)
