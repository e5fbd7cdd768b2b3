"""Hugging Face MoE models with their experts served by a `hostpin.Store`."""

from ._load import from_pretrained, get_group, get_store
from ._trace import record_trace

__all__ = ["from_pretrained", "get_group", "get_store", "record_trace"]
