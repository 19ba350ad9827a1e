"""Finds the cards of which a fraction is taken: in the files' ResourceSlices, or else in the cluster's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec

from gpuslice.api.decode import convert
from gpuslice.api.errors import GpusliceError
from gpuslice.api.names import DRIVER
from gpuslice.api.quantity import format_quantity
from gpuslice.api.resource import ResourceSlice
from gpuslice.commands.check.documents import Document
from gpuslice.commands.convert.objects import objects_among
from gpuslice.manifests.conversion.cards import Card, cards_in

_MOST_NAMED = 8


@dataclass
class KnownCards:
    """Looks for the cards when they are first iterated, so that most runs contact no cluster."""

    documents: Sequence[Document]
    ask_cluster: Callable[[], Sequence[ResourceSlice]]
    say: Callable[[str], None]

    def __iter__(self) -> Iterator[Card]:
        return iter(self._cards)

    @cached_property
    def _cards(self) -> list[Card]:
        whose, cards = "the files'", {card for each in self._in_files() for card in cards_in(each)}
        if not cards:
            try:
                whose, cards = (
                    "the cluster's",
                    {card for each in self.ask_cluster() for card in cards_in(each)},
                )
            except GpusliceError as error:
                self.say(f"the cluster cannot be asked for its GPUs' memory: {error}")
                return []
        named = [f"{each.product} ({format_quantity(each.memory)})" for each in sorted(cards)[:_MOST_NAMED]]
        listed = ", ".join(named) + ", and more" * (len(cards) > _MOST_NAMED)
        self.say(
            f"fractions are taken of {whose} GPUs: {listed}" if cards else f"no node offers {DRIVER}'s GPUs"
        )
        return sorted(cards)

    def _in_files(self) -> Iterator[ResourceSlice]:
        for item in (each for document in self.documents for each in objects_among(document.data, {})):
            if item.get("kind") == "ResourceSlice":
                with suppress(msgspec.ValidationError):
                    yield convert(item, ResourceSlice)
