"""Expert memory for Mixture-of-Experts models: hot experts in VRAM, the rest in pinned RAM.

`Store` serves experts as zero-copy tensors, and `hostpin.transformers` runs Hugging Face models
on one.
"""

from ._errors import (
    ArgumentError,
    BusyError,
    DeviceError,
    DeviceLostError,
    DowngradeWarning,
    Error,
    FileError,
    FormatError,
    NotPinnedError,
    UnavailableError,
)
from ._native import VERSION, Buffer, Expert, Lease, Loan, Model, Store, Trace, devices, machines
from ._settings import Settings

__version__ = VERSION

__all__ = [
    "ArgumentError",
    "Buffer",
    "BusyError",
    "DeviceError",
    "DeviceLostError",
    "DowngradeWarning",
    "Error",
    "Expert",
    "FileError",
    "FormatError",
    "Lease",
    "Loan",
    "Model",
    "NotPinnedError",
    "Settings",
    "Store",
    "Trace",
    "UnavailableError",
    "devices",
    "machines",
]
