"""Defines GPUQueue, gpuslice's only custom resource. The chart has its schema."""

import re
from functools import lru_cache

from gpuslice.api.meta import Condition, LabelSelector, Object, Struct


class ModelQuota(Struct, frozen=True, kw_only=True):
    name: str
    guarantee: float = 0
    limit: float | None = None


class QueueSpec(Struct, frozen=True, kw_only=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    guarantee: float = 0
    limit: float | None = None
    models: tuple[ModelQuota, ...] = ()
    weight: int = 1
    parent: str = ""
    min_run_time: str = ""


class QueueStatus(Struct, frozen=True, kw_only=True):
    used: float | None = None
    borrowed: float | None = None
    waiting: int | None = None
    conditions: tuple[Condition, ...] = ()


class GPUQueue(Object, frozen=True, kw_only=True):
    spec: QueueSpec = QueueSpec()
    status: QueueStatus = QueueStatus()


@lru_cache(maxsize=4096)
def is_model(model: str, product: str) -> bool:
    """Returns whether the product is of this model: `L4` matches "NVIDIA L4", but not "NVIDIA L40S".

    The empty name matches every product.
    """
    return not model or bool(re.search(rf"(?<![^\W_]){re.escape(model)}(?![^\W_])", product, re.IGNORECASE))
