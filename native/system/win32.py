"""The kernel32 functions, structures and constants that windows.py uses."""

import ctypes
import sys
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

assert sys.platform == "win32"  # tells type checkers on other systems to skip the rest

GENERIC_READ = 0x80000000
GENERIC_WRITE = 0x40000000
FILE_SHARE_ALL = 7  # read, write and delete
CREATE_NEW = 1
OPEN_EXISTING = 3
FILE_ATTRIBUTE_NORMAL = 0x80
FILE_FLAG_NO_BUFFERING = 0x20000000
INVALID_HANDLE_VALUE = HANDLE(-1).value
FILE_BASIC_INFO = 0
FILE_ALLOCATION_INFO = 5
FILE_END_OF_FILE_INFO = 6
LOCKFILE_FAIL_IMMEDIATELY = 1
LOCKFILE_EXCLUSIVE_LOCK = 2
FSCTL_GET_RETRIEVAL_POINTERS = 0x90073

ERROR_ACCESS_DENIED = 5
ERROR_SHARING_VIOLATION = 32
ERROR_LOCK_VIOLATION = 33
ERROR_HANDLE_EOF = 38
ERROR_DISK_FULL = 112
ERROR_MORE_DATA = 234
ERROR_USER_MAPPED_FILE = 1224


class Overlapped(ctypes.Structure):
    _fields_ = (
        ("internal", c_size_t),
        ("internal_high", c_size_t),
        ("offset", c_uint64),
        ("event", HANDLE),
    )


class MemoryRange(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("size", c_size_t))


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", DWORD),
        ("load", DWORD),
        ("total_physical", c_uint64),
        ("available_physical", c_uint64),
        ("page_file_and_virtual", c_uint64 * 5),
    )


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _declare(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_kernel32, name)
    function.restype, function.argtypes = result, arguments
    return function


CreateFile = _declare("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
ReOpenFile = _declare("ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
_TRANSFER = (HANDLE, c_void_p, DWORD, POINTER(DWORD), POINTER(Overlapped))
ReadFile = _declare("ReadFile", BOOL, *_TRANSFER)
WriteFile = _declare("WriteFile", BOOL, *_TRANSFER)
GetFileInformation = _declare("GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, c_void_p, DWORD)
SetFileInformation = _declare("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
LockFile = _declare("LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, POINTER(Overlapped))
DeviceIoControl = _declare(
    "DeviceIoControl",
    BOOL,
    *(HANDLE, DWORD, c_void_p, DWORD, c_void_p, DWORD, POINTER(DWORD), c_void_p),
)
GetCurrentProcess = _declare("GetCurrentProcess", HANDLE)
PrefetchVirtualMemory = _declare(
    "PrefetchVirtualMemory", BOOL, HANDLE, c_size_t, POINTER(MemoryRange), DWORD
)
GlobalMemoryStatus = _declare("GlobalMemoryStatusEx", BOOL, POINTER(MemoryStatus))
GetWorkingSetSize = _declare(
    "GetProcessWorkingSetSize", BOOL, HANDLE, POINTER(c_size_t), POINTER(c_size_t)
)
SetWorkingSetSize = _declare("SetProcessWorkingSetSize", BOOL, HANDLE, c_size_t, c_size_t)
VirtualLock = _declare("VirtualLock", BOOL, c_void_p, c_size_t)
