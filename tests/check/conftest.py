from tests.check.samples import check

__all__ = ["check"]
