"""The options that `agent` and `simulate share` have in common."""

from typing import Annotated

import typer

MAX_QUOTA, MIN_QUOTA, UPDATE_RATE, WINDOW_SIZE = 50.0, 20.0, 0.5, 10000.0

MaxQuota = Annotated[
    float, typer.Option(metavar="MS", help="The longest token, and the one that a slice starts with.")
]
MinQuota = Annotated[float, typer.Option(metavar="MS", help="The shortest token.")]
UpdateRate = Annotated[
    float,
    typer.Option(metavar="FRACTION", help="How far use must differ from a token's length to change it."),
]
WindowSize = Annotated[
    float, typer.Option(metavar="MS", help="How far back use is remembered: the most a slice can owe others.")
]
# For benchmarks, and no part of the public interface.
Changes = Annotated[str, typer.Option(hidden=True)]
