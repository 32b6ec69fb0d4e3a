"""Two simulated accelerators, `sim:0` and `sim:1`, that compute on the CPU under CUDA's rules.

Tensors of two devices do not mix, except for CPU scalars and CPU indices; `.numpy()` fails; and every copy and wait is
counted. Registering them changes `torch.accelerator` for the whole process, so only `pytest --device` does it.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import wraps

import torch
from torch.utils import backend_registration

PLACEMENTS = ("one-gpu", "two-gpus", "no-float64")
"""A model on `sim:0`; one split between both devices; and one on `sim:0` with float64 refused."""
CPU = torch.device("cpu")
_COUNTS = Counter()
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_FACTORIES = "empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m linspace".split()  # noqa: SIM905


class Backend:
    """What `torch.sim` is, as `torch.cuda` is for CUDA."""

    float64 = True
    """False refuses float64, as Apple's MPS does."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    manual_seed_all = set_rng_state = synchronize = empty_cache = staticmethod(lambda *args: None)
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())  # it draws from the CPU's generator
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 2)
    mem_get_info = staticmethod(lambda device: (8 * 2**30, 8 * 2**30))
    memory_reserved = memory_allocated = staticmethod(lambda device: 0)


class Simulated(torch.Tensor):
    """A tensor on a simulated device. `held` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # accelerate calls a parameter's class as it would `Parameter`
            return torch.nn.Parameter(held, requires_grad)
        if held.dtype == torch.float64 and not Backend.float64:
            raise TypeError("this device has no float64")
        differs = held.is_inference() != torch.is_inference_mode_enabled()  # a view keeps its base's mode
        with torch.inference_mode(held.is_inference()) if differs else nullcontext():
            tensor = cls._make_wrapper_subclass(
                cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
            )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **options})

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu().numpy(force=True)

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(vars(self), held=copied.held)
        return memo.setdefault(id(self), copied)


def _held(value, tensors):
    """An argument for the CPU. The tensors that it had are added to `tensors`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return [each if type(each) is int else _held(each, tensors) for each in value]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.held if kind is Simulated else value
    return CPU if kind is torch.device and value.type == "sim" else value


def _run(operator, args, kwargs):
    """Apply the rules, and compute on the CPU."""
    name = operator.overloadpacket.__name__
    if name in ("to", "type_as"):  # these arrive whole under inference_mode
        return operator.decompose(*args, **kwargs)
    tensors = []
    plain_args, plain_kwargs = _held(args, tensors), {key: _held(value, tensors) for key, value in kwargs.items()}
    device = kwargs.get("device") or next(each.device for each in tensors if isinstance(each, Simulated))
    if device.type == "sim" and device.index is None:
        device = torch.device("sim", 0)
    if name == "_to_copy":
        _count_copy(args[0].device, device)
    elif name == "copy_":
        _count_copy(args[1].device, device := args[0].device)
    elif len(tensors) > 1 and not name.endswith(("_as", "shallow_copy_type")):
        _require_one_device(name, args, tensors, device)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'sim' device type for generator but found 'cpu' ({name})")
    _COUNTS["waits"] += name in _WAITS

    result = operator(*plain_args, **plain_kwargs)
    given = {id(getattr(each, "held", each)): each for each in tensors}

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return type(value)(map(placed, value)) if isinstance(value, list | tuple) else value
        if (same := given.get(id(value))) is None:
            return Simulated(value, device) if device.type == "sim" else value
        if (same.shape, same.stride()) != (value.shape, value.stride()):  # reshaped in place
            with torch._C._DisableTorchDispatch():
                same.data = Simulated(value, device)
        return same

    return placed(result)


def _require_one_device(name, args, tensors, device):
    if name in _INDEXING:
        indices = [each for each in args[1] if each is not None]
        _COUNTS["copies"] += sum(each.is_cpu for each in indices)
        _COUNTS["waits"] += sum(each.dtype == torch.bool and not each.is_cpu for each in indices)
        tensors = [args[0], *args[2:3], *(each for each in indices if not each.is_cpu)]
    written = args[0] if name.endswith("_") or name in _INDEXING else None
    for tensor in tensors:
        if tensor.device != device and not (tensor.is_cpu and tensor.ndim == 0 and tensor is not written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {device} and {tensor.device}"
            )


def _count_copy(source, target):
    _COUNTS["copies"] += source != target
    _COUNTS["waits"] += source != target == CPU


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(data, device=)` copies by this route, with the subclass's own dispatch switched off."""
    _count_copy(source.device, target.device)
    _held(target, []).copy_(_held(source, []))
    return target


@contextmanager
def counted():
    """Gives a Counter that afterwards holds the `copies` between devices, and the `waits` of the CPU for a device."""
    before, counts = _COUNTS.copy(), Counter()
    yield counts
    counts.update(_COUNTS - before)


def _in_this_thread(function):
    @wraps(function)
    def run(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return function(*args, **kwargs)

    return run


def register():
    """Make the simulated devices this process's accelerator. It cannot be undone."""
    backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
    # Autograd makes a thread for the first device only, and `inference_mode(False)` turns its threads on again.
    for name in ("grad", "backward"):
        setattr(torch.autograd, name, _in_this_thread(getattr(torch.autograd, name)))
    torch.accelerator.empty_cache = Backend.empty_cache  # a Python backend has no allocator to ask
    Backend.library = library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    for factory in [*_FACTORIES, "_local_scalar_dense"]:
        name, _, overload = factory.partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        library.impl(factory, lambda *args, op=operator, **kwargs: _run(op, args, kwargs), "PrivateUse1")
