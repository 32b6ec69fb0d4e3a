"""Hashes of tensors, fast enough to take of a whole model before each use."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from ictlens.core.devices import on_host

_ROW = 512
_WORTH_THREADS = 2**24  # bytes


def tensor_hash(tensor: Tensor) -> str:
    """A hash of a tensor's shape, dtype and bytes. It is the same on every device and machine."""
    hashed = xxhash.xxh3_128(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    if not tensor.is_meta:
        hashed.update(_bytes(tensor).cpu().numpy().data)
    return hashed.hexdigest()


def tensor_hashes(tensors: Iterable[Tensor], *, portable: bool = True) -> list[str]:
    """Each tensor's hash. If they need not be `portable` between devices, a GPU sends only sums to the host."""
    if not portable:
        given = list(tensors)
        values = on_host([each if each.is_cpu or each.is_meta else _folded(each) for each in given])
        hashes = zip(given, values, tensor_hashes(values), strict=True)
        return [hashed if each is value else f"{hashed} {each.shape} {each.dtype}" for each, value, hashed in hashes]
    values = list(tensors)
    if sum(each.nbytes for each in values) < _WORTH_THREADS:
        return list(map(tensor_hash, values))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # xxhash lets go of the interpreter lock
        return list(pool.map(tensor_hash, values))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _folded(tensor: Tensor) -> Tensor:
    """The sums of the rows and of the columns of a table of its bits, which an edit or a reordering changes."""
    data = _bytes(tensor)
    if (short := -len(data) % (8 * _ROW)) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(short)])
    table = data.view(torch.int64).view(-1, _ROW)
    return torch.cat([table.sum(0), table.sum(1)])
