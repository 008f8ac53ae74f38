"""A CUDA driver with two SM90 cards and an SM75 one, whose kernels run in the simulator.

It sits below the real cuda-bindings, so every call crosses the driver's C interface. GPU memory is host memory.
"""

import ctypes
import itertools
import re
import threading
import traceback
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from despina import sim

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX, INVALID_HANDLE = 1, 2, 201, 218, 400
LAUNCH_FAILED, CAPTURE_UNSUPPORTED = 719, 900
CAPABILITIES = [(9, 0), (9, 0), (7, 5)]
FIRST_CONTEXT = 0x100
RELAXED = 2
Handle = POINTER(c_uint64)


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_uint64),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    )


class Launch(NamedTuple):
    name: str
    grid: tuple
    stream: int
    device: int
    attributes: dict
    parameters: list


class Refusal(Exception):
    """Its argument is a status of the driver."""


def takes(*types):
    def mark(method):
        method.types = types
        return method

    return mark


class Thread(threading.local):
    context, capture_mode, pushed = 0, 0, ()


class SimulatedDriver:
    def __init__(self, library):
        self.thread, self.handles, self.lock = Thread(), itertools.count(0x1000, 0x10), threading.Lock()
        self.memory, self.modules, self.cubins, self.shared_limits = {}, {}, {}, {}
        self.reset()
        self._library, self._callbacks = ctypes.CDLL(library), {}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._function_named)
        c_void_p.in_dll(self._library, "find_function").value = ctypes.cast(self._find, c_void_p).value

    def reset(self):
        self.calls, self.launches, self.faults = [], [], []
        self.executes, self.capturing, self.trapped = True, False, False
        self.free_bytes, self.jit_log, self.clock, self.events = 1 << 20, "", 0.0, {}
        self.host_regions = []
        self.duration = lambda launch: 1.0
        self.local_bytes = lambda name: 8

    def _function_named(self, name, version):
        name = name.decode()
        if name == "cuGetProcAddress":
            return ctypes.cast(self._library.cuGetProcAddress_v2, c_void_p).value
        if not hasattr(self, name):
            return None
        method = getattr(self, name)

        def call(*arguments):
            self.calls.append(name)
            try:
                method(*arguments)
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                self.faults.append(traceback.format_exc())
                return LAUNCH_FAILED
            return 0

        callback = self._callbacks.setdefault(name, ctypes.CFUNCTYPE(c_int, *method.types)(call))
        return ctypes.cast(callback, c_void_p).value

    @property
    def device(self):
        if not self.thread.context:
            raise Refusal(INVALID_CONTEXT)
        if self.trapped:
            raise Refusal(LAUNCH_FAILED)
        return self.thread.context - FIRST_CONTEXT

    def _forbidden_in_capture(self):
        if self.capturing and self.thread.capture_mode != RELAXED:
            raise Refusal(CAPTURE_UNSUPPORTED)

    def register(self, array, device):
        """Count a NumPy array as the memory of a device."""
        self.memory[array.ctypes.data] = (array, device)
        return array.ctypes.data

    def _allocate(self, size):
        self._forbidden_in_capture()
        room = np.full(size + 256, 0xA5, np.uint8)
        return self.register(room[-room.ctypes.data % 256 :][:size], self.device)

    def _owner(self, address):
        for start, (array, device) in list(self.memory.items()):
            if 0 <= address - start < array.nbytes:
                return start, array.nbytes, device
        raise Refusal(INVALID_VALUE)

    @takes(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @takes(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = 13020

    @takes(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, text):
        text[0] = b"simulated error"

    @takes(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        count[0] = len(CAPABILITIES)

    @takes(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Simulated GPU\0", 14)

    @takes(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = CAPABILITIES[device]
        known = {10: 32, 12: 65536, 13: 1_980_000, 16: 132, 36: 2_619_000, 37: 5120, 75: major, 76: minor, 97: 232448}
        value[0] = known[attribute]

    @takes(Handle, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = FIRST_CONTEXT + device

    @takes(Handle)
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.context

    @takes(c_uint64)
    def cuCtxSetCurrent(self, context):
        self.thread.context = context

    @takes(c_uint64)
    def cuCtxPushCurrent(self, context):
        self.thread.pushed, self.thread.context = (self.thread.context, self.thread.pushed), context

    @takes(Handle)
    def cuCtxPopCurrent(self, context):
        context[0] = self.thread.context
        self.thread.context, self.thread.pushed = self.thread.pushed

    @takes(POINTER(c_int))
    def cuCtxGetDevice(self, device):
        device[0] = self.device

    @takes()
    def cuCtxSynchronize(self):
        if self.capturing:
            raise Refusal(CAPTURE_UNSUPPORTED)
        assert self.device >= 0

    @takes(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.capture_mode, mode[0] = mode[0], self.thread.capture_mode

    @takes(c_uint64, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.capturing

    @takes(Handle, c_size_t)
    def cuMemAlloc(self, address, size):
        if size > self.free_bytes:
            raise Refusal(OUT_OF_MEMORY)
        address[0] = self._allocate(size)

    @takes(Handle, c_size_t, c_uint)
    def cuMemHostAlloc(self, address, size, flags):
        assert flags == 3
        address[0] = self._allocate(size)

    @takes(c_uint64)
    def cuMemFree(self, address):
        del self.memory[address]

    @takes(Handle, POINTER(c_size_t), c_uint64)
    def cuMemGetAddressRange(self, start, size, address):
        start[0], size[0], _ = self._owner(address)

    @takes(POINTER(c_int), c_int, c_uint64)
    def cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == 9
        value[0] = self._owner(address)[2]

    @takes(c_uint64, c_uint64, c_size_t)
    def cuMemcpy(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    @takes(c_uint64, c_uint64, c_size_t, c_uint64)
    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        assert self._owner(destination) and self._owner(source)
        ctypes.memmove(destination, source, size)

    @takes(c_uint64, c_uint, c_size_t, c_uint64)
    def cuMemsetD32Async(self, address, value, count, stream):
        assert self._owner(address + 4 * count - 1) == self._owner(address)

    @takes(Handle, c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = next(self.handles)

    @takes(c_uint64, c_uint64)
    def cuEventRecord(self, event, stream):
        self.events[event] = (self.clock, stream)

    @takes(c_uint64, c_uint64, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.calls.append(f"{stream} waits for {self.events[event][1]}")

    @takes(POINTER(c_float), c_uint64, c_uint64)
    def cuEventElapsedTime(self, elapsed, start, end):
        elapsed[0] = self.events[end][0] - self.events[start][0]

    @takes(c_uint64)
    def cuEventDestroy(self, event):
        self.events.pop(event, None)

    def _load(self, ptx):
        self._forbidden_in_capture()
        handle = next(self.handles)
        self.modules[handle] = (sim.load(ptx), self.device)
        return handle

    @takes(Handle, c_void_p)
    def cuModuleLoadData(self, module, image):
        header = ctypes.string_at(image, 64)
        same = [cubin for cubin in self.cubins if cubin[:64] == header and ctypes.string_at(image, len(cubin)) == cubin]
        module[0] = self._load(self.cubins[same[0]])

    @takes(Handle, c_char_p, c_uint, POINTER(c_int), Handle)
    def cuModuleLoadDataEx(self, module, image, count, options, values):
        given = dict(zip(options[:count], values[:count]))
        assert given[12] == 1, "the log is not verbose"

        def log(option, text):
            assert len(text) < given[option + 1]
            ctypes.memmove(given[option], text.encode() + b"\0", len(text) + 1)

        try:
            module[0] = self._load(image.decode())
        except sim.InvalidPtx as error:
            log(5, "ptxas application ptx input, line {}; error".format(*re.findall(r"line (\d+)", str(error))))
            raise Refusal(INVALID_PTX) from None
        log(3, self.jit_log)

    @takes(Handle, c_uint64, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        assert self.modules[module][0].name == name.decode()
        function[0] = module

    @takes(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.shared_limits[function] = value

    @takes(POINTER(c_int), c_int, c_uint64)
    def cuFuncGetAttribute(self, value, attribute, function):
        value[0] = {0: 1024, 3: self.local_bytes(self.modules[function][0].name), 4: 40}[attribute]

    @takes(c_uint64, c_int, c_uint, c_uint64, Handle, Handle, POINTER(c_uint), POINTER(c_uint), *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, kind, rank, base, dims, strides, box, steps, interleave, swizzle, l2, fill):
        assert self.device >= 0 and out % 64 == 0 and steps[:rank] == [1] * rank
        assert (interleave, fill) == (0, 0) and l2 >= 2
        size, swizzle_bytes = {0: 1, 1: 2, 2: 4, 4: 8}[kind], (0, 32, 64, 128)[swizzle]
        encoded = sim.encode_tensor_map(base, size, dims[:rank], strides[: rank - 1], box[:rank], swizzle_bytes)
        ctypes.memmove(out, encoded, len(encoded))

    @takes(POINTER(Config), c_uint64, Handle, c_uint64)
    def cuLaunchKernelEx(self, pointer, function, addresses, extra):
        config, (program, device) = pointer[0], self.modules[function]
        grid, block = tuple(config.grid), tuple(config.block)
        if device != self.device:
            raise Refusal(INVALID_HANDLE)
        if not all(grid) or max(grid[1:]) > 65535 or config.shared > self.shared_limits.get(function, 48 * 1024):
            raise Refusal(INVALID_VALUE)
        assert not extra and block[1:] == (1, 1)
        declared = program.kernel.parameters
        values = [ctypes.string_at(addresses[index], each.size) for index, each in enumerate(declared)]
        attributes = {each.id: each.value[0] for each in config.attributes[: config.count]} if config.count else {}
        launch = Launch(program.name, grid, config.stream, device, attributes, values)
        self.launches.append(launch)
        self.clock += self.duration(launch)
        if not self.executes:
            return
        buffer = b""
        for each, value in zip(declared, values):
            buffer += bytes(-len(buffer) % each.alignment) + value
        regions = [sim.Region("memory", start, array.nbytes) for start, (array, _) in list(self.memory.items())]
        regions += self.host_regions
        try:
            with self.lock:
                sim.launch(program, grid, block[0], config.shared, buffer, regions)
        except sim.Trap:
            self.trapped = True
