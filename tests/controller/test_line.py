from hypothesis import given
from hypothesis import strategies as st

from gpuslice.controller.line import Change, Line


def line_of(*keys):
    line = Line()
    for rank, key in enumerate(keys):
        line.enter(key, (rank,))
    return line


def drain(line, *, parking=None, now=0.0):
    """The pods that come up. Those for which `parking` gives a shape are parked until a device is freed."""
    seen = []
    while key := line.take(now):
        seen.append(key)
        if parking and (shape := parking(key)):
            line.park(key, shape, "NoFit", Change.DEVICE_FREED)
    return seen


def test_pods_come_up_once_in_order_of_rank():
    line = Line()
    for key, rank in (("b", 2), ("c", 3), ("a", 1)):
        line.enter(key, (rank,))
        line.wake(key)
    assert drain(line) == ["a", "b", "c"]


def test_a_parked_pod_sleeps_through_changes_that_cannot_help_it():
    line = line_of("a")
    drain(line, parking=lambda key: key)
    line.stir(Change.POD_LEFT)
    assert drain(line) == []
    line.stir(Change.DEVICE_FREED)
    assert drain(line) == ["a"]


def test_of_pods_alike_only_the_first_is_tried_while_it_does_not_fit():
    line = line_of(*"abcde")
    drain(line, parking=lambda key: "alike")
    line.stir(Change.DEVICE_FREED)
    assert drain(line, parking=lambda key: "alike") == ["a"]
    line.stir(Change.DEVICE_FREED)
    assert drain(line, parking=lambda key: "alike" if key > "b" else None) == ["a", "b", "c"]


def test_the_next_of_a_shape_is_tried_if_the_first_leaves_before_its_turn():
    line = line_of("a", "b")
    drain(line, parking=lambda key: "alike")
    line.stir(Change.DEVICE_FREED)
    line.leave("a")
    assert drain(line) == ["b"]


def test_a_new_reason_reaches_every_pod_of_the_shape():
    line = line_of(*"abc")
    drain(line, parking=lambda key: "alike")
    line.stir(Change.DEVICE_FREED)
    line.park(line.take(0), "alike", "InvalidSelector", Change.CATALOGUE)
    assert drain(line) == ["b", "c"]


def test_an_alarm_rings_once_at_the_earliest_time_asked_for():
    line = line_of("a")
    drain(line)
    for when in (7, 5, 9):
        line.wake_at("a", when)
    assert (line.next_alarm(), drain(line, now=4), drain(line, now=5), drain(line, now=10)) == (
        5,
        [],
        ["a"],
        [],
    )


def test_a_pod_made_again_under_its_name_goes_to_the_back():
    line = line_of("a", "b")
    line.leave("a")
    line.enter("a", (9,))
    assert drain(line) == ["b", "a"]


def test_constant_churn_does_not_starve_the_back_of_a_long_line():
    line, seen = line_of(*(f"pod-{number:04}" for number in range(1000))), []
    while "pod-0999" not in seen and len(seen) < 2000:
        seen.append(line.take(0))
        line.park(seen[-1], seen[-1], "NoFit", Change.DEVICE_FREED)
        line.stir(Change.DEVICE_FREED)
    assert "pod-0999" in seen
    assert line.take(0) == "pod-0000", "and the changes are not forgotten"


@given(st.lists(st.tuples(st.sampled_from(["arrive", "free", "cancel"]), st.integers(1, 4)), max_size=60))
def test_sleeping_starts_the_same_pods_as_trying_everyone_every_time(steps):
    line, sizes, waiting, room = Line(), {}, [], 0
    for number, (step, size) in enumerate(steps):
        if step == "arrive":
            sizes[str(number)] = size
            waiting.append(str(number))
            line.enter(str(number), (number,))
        elif step == "free":
            room += size
            line.stir(Change.DEVICE_FREED)
        elif waiting:
            line.leave(waiting.pop(size % len(waiting)))

        expected, left = [], room
        for key in waiting:
            if sizes[key] <= left:
                left -= sizes[key]
                expected.append(key)
        started = []
        while key := line.take(0):
            if sizes[key] <= room:
                room -= sizes[key]
                started.append(key)
                waiting.remove(key)
            else:
                line.park(key, sizes[key], "NoFit", Change.DEVICE_FREED)
        assert started == expected
