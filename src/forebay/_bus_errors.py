"""Survive reading a mapped file that is cut short, which would otherwise end the process.

The kernel answers such a read with SIGBUS, and no check beforehand can rule that out. Python's own
handlers run too late, so this one is installed with `sigaction`. It puts zeros in the place of the
map and notes the file as lost. The read then ends, and the reader throws its result away.
"""

import ctypes
import mmap
import signal
import sys
from weakref import WeakKeyDictionary

from forebay._mapping import Buffer, Memory, libc

_MAC = sys.platform == "darwin"
_SA_SIGINFO = 0x40 if _MAC else 4
_MAP_FIXED = 0x10
_FAULT_CODES = range(1, 6)  # A signal with any other code was sent, and has no address.


class _SignalAction(ctypes.Structure):
    """C's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint32 * (1 if _MAC else 32)),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalInfo(ctypes.Structure):
    """The start of C's `siginfo_t`."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("error", ctypes.c_int),
        ("code", ctypes.c_int),
        ("other", ctypes.c_int * (3 if _MAC else 0)),
        ("address", ctypes.c_size_t),
    )


lost: set[str] = set()  # The ids of the files whose maps have been replaced by zeros.
_watched: WeakKeyDictionary[Memory, str] = WeakKeyDictionary()
_displaced: list[_SignalAction] = []  # The earlier handler, which gets all other faults.


def watch(view: Buffer, file_id: str) -> None:
    """Make a fault in the map behind `view` harmless. Look in `lost` after each read of it."""
    owner: object = view
    while owner is not None and not isinstance(owner, Memory):
        owner = getattr(owner, "base", None)
    if owner is not None:
        _watched[owner] = file_id
        install_handler()


def install_handler() -> None:
    """Call this again before reading: `faulthandler`, Ray and torch's workers install their own."""
    if _watched:
        before = _SignalAction()
        libc.sigaction(signal.SIGBUS, ctypes.byref(_OURS), ctypes.byref(before))
        if before.handler != _OURS.handler:
            _displaced[:] = [before]


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _handle(number: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
    """Runs on the thread that faulted. When it returns, that thread tries its read again."""
    is_fault = info.contents.code in _FAULT_CODES
    if is_fault and _replace_with_zeros(info.contents.address):
        return
    # The other handler may pass the signal back to this one, and the default then ends the process.
    other = _displaced.pop() if _displaced else _SignalAction()
    libc.sigaction(number, ctypes.byref(other), None)
    if not is_fault:
        signal.raise_signal(number)


def _replace_with_zeros(address: int) -> bool:
    """Whether this address was in a watched map."""
    for reference in _watched.keyrefs():
        memory = reference()
        if memory is not None and 0 <= address - memory.address < memory.size:
            lost.add(_watched[memory])
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            placed = libc.mmap(memory.address, memory.size, mmap.PROT_READ, flags, -1, 0)
            return bool(placed == memory.address)
    return False


_OURS = _SignalAction(handler=ctypes.cast(_handle, ctypes.c_void_p), flags=_SA_SIGINFO)
