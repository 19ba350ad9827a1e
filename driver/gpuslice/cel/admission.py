"""Whether the API server would take an expression, for those that it has not seen yet."""

from gpuslice.cel import tree
from gpuslice.cel.budget import MAX_STEPS, Budget
from gpuslice.cel.checker import check
from gpuslice.cel.errors import Rejected
from gpuslice.cel.estimate import MAX_COST, too_costly
from gpuslice.cel.selector import compile_selector, does_not_compile
from gpuslice.cel.syntax import parse


def check_admission(expression: str, minor: int) -> None:
    """Raises `SelectorError` if Kubernetes 1.`minor` would refuse the expression."""
    compile_selector(expression)
    checked = check(parse(expression), Budget(MAX_STEPS))
    for node, overloads in checked.overloads.items():
        if (since := overloads[0].since) > minor:
            name = overloads[0].name.lstrip(".@")
            cause = f"{name} needs Kubernetes 1.{since}, and this is judged as 1.{minor}: do without it"
            raise does_not_compile(expression, Rejected(cause, node.at))
    if found := too_costly(checked):
        node, unknown_size = found
        cause = f"Kubernetes refuses it as too complex, {_why(node, unknown_size)}"
        raise does_not_compile(expression, Rejected(cause, node.at))


def _why(node: tree.Node, unknown_size: bool) -> str:
    if not unknown_size:
        return f"for a worst-case cost above {MAX_COST:,}: nest fewer loops"
    if isinstance(node, tree.Call) and node.name in ("==", "!="):
        return (
            f"knowing the size of neither side of {node.name}: compare with a literal, "
            "or use compareTo for quantities and versions"
        )
    name = node.macro if isinstance(node, tree.Loop) else node.name if isinstance(node, tree.Call) else "it"
    return (
        f"not knowing the size of what {name.lstrip('.')} is given: give it a literal or an attribute "
        "directly, after has() rather than through .?"
    )
