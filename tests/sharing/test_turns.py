"""Who is suspended and resumed in a standalone agent, in named cases and in seeded random runs."""

import random
from dataclasses import replace

import pytest

from gpuslice.sharing.turns import SHORT_WHILE, Amounts, Command, Place, decide, owners, total

TURN, NOW = 30.0, 1000.0
CAPACITY = Amounts({(gpu, key): size for gpu in "01" for key, size in (("memory", 80), ("compute", 100))})


def command(name, memory=40, gpus="0", compute=1, **facts):
    size = Amounts({(gpu, key): n for gpu in gpus for key, n in (("memory", memory), ("compute", compute))})
    return Command(name=name, size=size, **{"since": NOW - 10, "active_at": NOW, **facts})


def peer(name, memory=40, **facts):
    return command(name, memory, suspend_after=600, **facts)


def waiting(waiter, seconds=0):
    return replace(waiter, place=Place.AWAY, waiting_since=NOW - seconds, was_suspended=True)


CASES = {
    "an idle command is suspended after its time": ([peer("a", active_at=NOW - 600)], "suspend a"),
    "one that did not ask never is": ([command("a", active_at=0), waiting(peer("b", 80), 900)], ""),
    "a call resumes a command whose room is free": ([waiting(peer("a"))], "resume a"),
    "an owner displaces a busy borrower at once": ([waiting(peer("a", 80)), command("b")], "suspend b"),
    "but not during a turn that it waited for": (
        [waiting(peer("a", 80)), command("b", waited_a_turn=True)],
        "",
    ),
    "a borrower that cannot be suspended is left alone": (
        [waiting(peer("a", 80), 900), command("b", suspendable=False)],
        "",
    ),
    "unless it is preemptible": (
        [waiting(peer("a", 80)), command("b", suspendable=False, preemptible=True)],
        "end b",
    ),
    "and then only if suspending others will not do": (
        [
            waiting(peer("a", 50)),
            command("b", 31, suspendable=False, preemptible=True, gpus="1"),
            command("c", 31),
            command("d", 20, suspendable=False, preemptible=True),
        ],
        "suspend c",
    ),
    "a borrower does not take an idle owner's room early": (
        [peer("a", 80, active_at=NOW - 9), waiting(command("b"), TURN - 1)],
        "",
    ),
    "until it has waited a turn": (
        [peer("a", 80, active_at=NOW - 9), waiting(command("b"), TURN)],
        "suspend a",
    ),
    "the longest idle goes first": (
        [peer("a", active_at=NOW - 3), peer("b", active_at=NOW - 8), waiting(peer("c"))],
        "suspend b",
    ),
    "a busy one keeps its turn": ([peer("a"), peer("b"), waiting(peer("c"), 900)], ""),
    "and then the one that has run longest goes": (
        [peer("a", since=NOW - TURN), peer("b", since=NOW - 2 * TURN), waiting(peer("c"))],
        "suspend b",
    ),
    "nobody goes until all who must can": (
        [peer("a", active_at=NOW - 9), peer("b"), waiting(peer("c", 80))],
        "",
    ),
    "the first to wait is the first served": (
        [peer("a"), waiting(peer("b"), 1), waiting(peer("c"), 2)],
        "resume c",
    ),
    "a later one does not take room that an earlier one needs": (
        [peer("a"), waiting(peer("b", 80), 2), waiting(peer("c", 10), 1)],
        "",
    ),
    "but may have what that can spare": (
        [peer("a", 50), waiting(peer("b", 50), 2), waiting(peer("c", 10), 1)],
        "resume c",
    ),
    "guarantees of time must fit too": ([peer("a", compute=60), waiting(peer("b", compute=60))], ""),
}


@pytest.mark.parametrize(("commands", "expected"), CASES.values(), ids=CASES)
def test_rule(commands, expected):
    plan = decide(commands, CAPACITY, NOW, TURN)
    verbs = {"suspend": plan.suspend, "resume": plan.resume, "end": plan.end}
    assert ", ".join(f"{verb} {name}" for verb, names in verbs.items() for name in names) == expected


@pytest.mark.parametrize("seed", range(12))
def test_no_gpu_ever_holds_too_much_and_every_command_gets_work_done(seed):
    """Each command alternates between work and rest. Copies take time, and a wait is bounded by the turns."""
    chance, commands, rhythm = random.Random(seed), [], {}
    for name in "abcdefg":
        one = command(
            name,
            chance.choice((10, 20, 30, 50, 80)),
            chance.choice(("0", "0", "1", "01")),
            chance.choice((1, 1, 40)),
            suspend_after=chance.choice((None, 2, 20)),
            since=0,
            active_at=0,
        )
        if not total(each for each in (*commands, one) if each.place is Place.ON_GPU) <= CAPACITY:
            one = replace(one, place=Place.AWAY, was_suspended=True)
        firm = [each for each in commands if not (each.suspend_after or each.was_suspended)]
        if total([*firm, one]) <= CAPACITY:  # As it must to be admitted.
            commands.append(one)
            rhythm[name] = chance.choice(((1, 3), (5, 40), (1000, 0)))
    kept = {each.name for each in owners(commands, CAPACITY) if not each.suspend_after}
    longest = (len(commands) + 1) * (TURN + 5)
    left, rests_until = {name: work for name, (work, _) in rhythm.items()}, dict.fromkeys(rhythm, 0)
    worked_at = dict.fromkeys(rhythm, 0)
    for now in range(700):
        plan = decide(commands, CAPACITY, now, TURN)
        assert not plan.end and not kept & plan.suspend.keys()
        for index, each in enumerate(commands):
            name, calls, change = each.name, now >= rests_until[each.name], {}
            if name in plan.suspend:
                change = {"place": Place.LEAVING, "since": now, "was_suspended": True}
            elif name in plan.resume:
                earned = now - each.waiting_since >= TURN
                change = {"place": Place.ARRIVING, "waiting_since": None, "waited_a_turn": earned}
            elif each.place is Place.LEAVING and chance.random() < 0.6:
                change = {"place": Place.AWAY}
            elif each.place is Place.ARRIVING and chance.random() < 0.6:
                change = {"place": Place.ON_GPU, "since": now + SHORT_WHILE / 2, "active_at": now + 0.5}
            elif each.place is Place.AWAY and calls and each.waiting_since is None:
                change = {"waiting_since": now}
            elif each.place is Place.ON_GPU and calls:
                change, left[name], worked_at[name] = {"active_at": now + 0.5}, left[name] - 1, now
                if not left[name]:
                    left[name], rests_until[name] = rhythm[name][0], now + 1 + rhythm[name][1]
            commands[index] = replace(each, **change)
            assert now - max(worked_at[name], rests_until[name]) <= longest, f"{name} starves"
        assert total(each for each in commands if each.place is not Place.AWAY) <= CAPACITY
