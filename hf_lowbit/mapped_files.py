"""Reading a checkpoint's tensors, memory-mapped where Transformers would map them, and syncing files to disk."""

import ctypes
import errno
import io
import json
import mmap
import os
import sys
import tempfile
from collections import UserDict
from collections.abc import Iterable
from functools import partial
from typing import IO, Any, cast
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import modeling_utils
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from hf_lowbit.formats import FormatError

from .load_options import get_load_argument

_HEADER_LENGTH_BYTES = 8
# The errors of a file system that cannot sync, and of one that cannot open a directory. EIO and ENOSPC are failures.
_SYNC_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
_DIRECTORY_SYNC_UNSUPPORTED = _SYNC_UNSUPPORTED | {errno.EBADF, errno.EACCES, errno.EPERM, errno.EISDIR, errno.EROFS}
# A mapping otherwise keeps a file descriptor, and a checkpoint may have more files than a process may open.
_UNTRACKED: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}

_temporary_mappings: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # by address


def _map_copy_on_write(descriptor: int) -> mmap.mmap:
    """Without MAP_NORESERVE, which Python has from 3.13, Linux refuses a file that is larger than memory and swap."""
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0), **_UNTRACKED)


def _is_mapping_disabled(path: str | os.PathLike[str]) -> bool:
    """Whether the load in progress has `disable_mmap=True`, or `path` is on hf-mount, where page faults deadlock."""
    return bool(get_load_argument("disable_mmap")) or modeling_utils._is_on_hf_mount(path)


def can_map_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Transformers' rule. Windows charges a copy-on-write mapping's whole size against the commit limit."""
    return sys.platform != "win32" and not _is_mapping_disabled(path)


class _LazyTensors(UserDict[str, Any]):
    """A dict of tensors in which a value may be stored as a function that reads it, on each access."""

    def __getitem__(self, name: str) -> Tensor:
        value = self.data[name]
        return value if isinstance(value, Tensor) else value()


class MappedFiles:
    """The tensors of a checkpoint, which is never resident as a whole.

    The pages of a mapped tensor are resident from the first read until `release`. A tensor of a file that must not be
    mapped is read into new memory on each access to `tensors`.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]], allow_torch_files: bool = False) -> None:
        self.tensors = cast(dict[str, Tensor], _LazyTensors())
        self.metadata: dict[str, str] = {}
        self.is_mapped = True
        self._mappings: list[tuple[int, mmap.mmap]] = []  # (address, mapping)
        for path in map(os.fsdecode, paths):
            if allow_torch_files and path.endswith(".bin"):  # Transformers selected it, and reads it with this call too
                self.tensors |= load_state_dict(path, disable_mmap=get_load_argument("disable_mmap"))
            else:
                self.add_file(path)

    def add_file(self, path: str) -> None:
        """Add the tensors of a safetensors file."""
        try:
            reader = safe_open(path, "pt", backend="pread")  # validates every offset and shape against the file size
        except SafetensorError as error:
            raise FormatError(f"{path} is truncated or is not a safetensors file: {error}") from error
        self.metadata |= reader.metadata() or {}
        with open(path, "rb") as file:
            header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            entries = json.loads(file.read(header_length))
            entries.pop("__metadata__", None)
            for name, entry in entries.items():
                if entry["dtype"] not in str_to_torch_dtype:
                    raise FormatError(f"{path}: {name!r} has the unsupported type {entry['dtype']}")
            if can_map_checkpoint(path):
                self._map_tensors(file.fileno(), _HEADER_LENGTH_BYTES + header_length, entries)
            else:
                self.is_mapped = False
                self.tensors |= cast(dict[str, Tensor], {name: partial(reader.get_tensor, name) for name in entries})

    def _map_tensors(self, descriptor: int, data_offset: int, entries: dict[str, Any]) -> None:
        mapping = _map_copy_on_write(descriptor)
        self._mappings.append((torch.frombuffer(mapping, dtype=torch.uint8).data_ptr(), mapping))
        for name, entry in entries.items():
            dtype = str_to_torch_dtype[entry["dtype"]]
            start, end = entry["data_offsets"]
            buffer = memoryview(mapping)[data_offset + start : data_offset + end]
            flat = torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype, device="cpu")
            self.tensors[name] = flat.view(entry["shape"])

    def release_pages(self, tensor: Tensor) -> None:
        """Evict the pages of a mapped tensor, or of a view of one. The tensor stays readable."""
        if tensor.device.type != "cpu" or not tensor.numel() or not hasattr(mmap, "MADV_DONTNEED"):
            return
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        for address, mapping in self._mappings:
            if 0 <= (offset := tensor.data_ptr() - address) < len(mapping):
                page_offset = offset % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_DONTNEED, offset - page_offset, page_offset + extent * tensor.element_size())


def sync_path(path: str | os.PathLike[str]) -> None:
    """Flush a file, or a directory's entries, to disk if the file system supports that."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (_DIRECTORY_SYNC_UNSUPPORTED if os.path.isdir(path) else _SYNC_UNSUPPORTED):
            raise


def set_random_access(data: Tensor, is_random: bool) -> None:
    """Disable or enable readahead for the uint8 CPU tensor `data`. It is a hint, which only a mapped file uses."""
    if hasattr(mmap, "MADV_RANDOM"):
        page_offset = data.data_ptr() % mmap.PAGESIZE
        address = ctypes.c_void_p(data.data_ptr() - page_offset)
        advice = mmap.MADV_RANDOM if is_random else mmap.MADV_NORMAL
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(page_offset + data.numel()), advice)


def open_temporary_file(directory: str | os.PathLike[str] | None) -> IO[bytes]:
    """Open an unnamed file in `directory` for `map_temporary_file`, or a buffer in memory if mapping is disabled."""
    if _is_mapping_disabled(directory or tempfile.gettempdir()):
        return io.BytesIO()
    return tempfile.TemporaryFile(dir=directory)


def map_temporary_file(file: IO[bytes]) -> Tensor:
    """Return the bytes of `file` as a flat uint8 tensor, which stays valid after `file` is closed."""
    if isinstance(file, io.BytesIO):
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
    file.flush()
    # A shared mapping takes no commit charge on Windows. Elsewhere it would share writes with forked processes.
    mapping = mmap.mmap(file.fileno(), 0) if sys.platform == "win32" else _map_copy_on_write(file.fileno())
    data = torch.frombuffer(mapping, dtype=torch.uint8)
    _temporary_mappings[data.data_ptr()] = mapping
    return data


def is_temporary_mapping(data: Tensor) -> bool:
    """Whether `data` starts a result of `map_temporary_file` that is backed by a file."""
    return data.data_ptr() in _temporary_mappings


def copy_to_temporary_mapping(data: Tensor, directory: str | os.PathLike[str] | None) -> Tensor:
    """Copy the uint8 tensor `data` to a mapped unnamed file in `directory`, or to memory if mapping is disabled."""
    if _is_mapping_disabled(directory or tempfile.gettempdir()):
        return data.detach().cpu()
    with open_temporary_file(directory) as file:
        file.write(data.detach().cpu().numpy().data)
        return map_temporary_file(file).view(data.shape)
