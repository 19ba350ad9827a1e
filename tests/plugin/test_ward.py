"""When a card is sick, and when it is well again."""

from pathlib import Path

import pytest

from gpuslice.gpu.discovery import MigInstance
from gpuslice.gpu.sightings import Sighting, Vitals
from gpuslice.plugin import health_file
from gpuslice.plugin.ward import Ward
from tests.plugin.cards import card

SAMPLE = Path(__file__).with_name("samples") / "health-v1.json"
OLD_DRIVER = Vitals(recovery_action=None)


def seen(index=0, **facts):
    return Sighting(**{"index": index, "gpu": card(index), "vitals": Vitals()} | facts)


def reasons(ward):
    return [chart.reason for chart in ward.charts.values()]


def returns_at(ward, start, **facts):
    """It is seen to be well each second from `start` on."""
    for now in range(start, start + 1000):
        ward.see([seen(**facts)], now)
        if reasons(ward) == [""]:
            return now
    return None


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"xids": (13, 79)}, "Xid"),
        ({"xids": (4242,)}, "Xid"),
        ({"uncorrectable_ecc": True}, "UncorrectableECC"),
        ({"vitals": Vitals(recovery_action=None, uncorrected=1)}, "UncorrectableECC"),
        *(({"vitals": Vitals(recovery_action=action)}, "NeedsReset") for action in (2, 6, 7, 99)),
        ({"vitals": None, "error": "GPU is lost"}, "Lost"),
        ({"hung": True}, "Unresponsive"),
        *(({"xids": (xid,)}, "") for xid in (13, 31, 32, 43, 45, 68, 69, 83, 109, 63, 94, 121)),
        ({"xids": (74,)}, ""),
        ({"vitals": Vitals(recovery_action=5)}, ""),
    ],
)
def test_each_symptom_affects_only_its_own_card(facts, reason):
    ward = Ward((), 10, ignored_xids=[74])
    ward.see([seen(0), seen(1, **facts)], 0)
    assert reasons(ward) == ["", reason]


def test_it_stays_out_while_the_driver_asks_for_a_reset_and_keeps_the_first_cause():
    ward = Ward((), 10)
    ward.see([seen(xids=(48,))], 0)
    assert returns_at(ward, 1, vitals=Vitals(recovery_action=1)) is None and reasons(ward) == ["Xid"]
    assert returns_at(ward, 2000) == 2010


def cut_up(**facts):
    instances = tuple(
        MigInstance(uuid=f"MIG-{n}", index=n, gpu_instance=n, compute_instance=0, profile="1g", memory=1)
        for n in range(3)
    )
    return seen(gpu=card(0, mig_instances=instances), **facts)


@pytest.mark.parametrize(
    ("rounds", "reason", "instances"),
    [
        ([{"instance_xids": ((0, 74), (1, 13))}], "Xid", (0,)),
        ([{"instance_xids": ((1, 13),)}], "", ()),
        ([{"instance_xids": ((2, 74),)}, {"instance_xids": ((1, 74),)}], "Xid", (1, 2)),
        ([{"instance_xids": ((9, 74),)}], "Xid", ()),
        ([{"instance_xids": ((1, 74),), "vitals": Vitals(recovery_action=1)}], "NeedsReset", ()),
        ([{"instance_xids": ((1, 74),)}, {"error": "GPU is lost"}], "Lost", ()),
        ([{"xids": (74,)}, {"instance_xids": ((1, 74),)}], "Xid", ()),
        ([{"error": "GPU is lost"}, {"instance_xids": ((1, 74),)}], "Lost", ()),
    ],
    ids=[
        "its own",
        "a program's",
        "one and then another",
        "of an instance that we do not know",
        "with a reset asked for",
        "and then the card is lost",
        "after the card's own",
        "while the card has yet to return",
    ],
)
def test_an_xid_is_confined_to_its_gpu_instance_only_while_the_card_is_well(rounds, reason, instances):
    ward = Ward((), 10)
    for now, facts in enumerate(rounds):
        ward.see([cut_up(**facts)], now)
    assert [(chart.reason, chart.instances) for chart in ward.charts.values()] == [(reason, instances)]
    assert returns_at(ward, 5) and ward.charts["GPU-0"].instances == ()


def test_each_relapse_doubles_the_wait_up_to_a_limit_and_a_long_calm_ends_that():
    ward, now, waits = Ward((), 10), 0, []
    for calm in (*[1] * 8, 601):
        ward.see([seen(xids=(79,))], now + calm)
        start = now + calm + 1
        waits.append((now := returns_at(ward, start)) - start)
    assert waits == [10, 20, 40, 80, 160, 320, 640, 640, 10]


def test_a_brief_hang_ends_with_the_answer_and_is_no_relapse():
    ward = Ward((), 10)
    for now in range(0, 200, 20):
        ward.see([seen(hung=True)], now)
        assert reasons(ward) == ["Unresponsive"] and returns_at(ward, now + 2) == now + 2
    ward.see([seen(xids=(79,))], 200)
    assert returns_at(ward, 201) == 211


@pytest.mark.parametrize(("then", "ends"), [({"hung": True}, 11), ({"error": "GPU is lost"}, 2)])
def test_a_hang_that_lasts_or_turns_to_worse_is_waited_out(then, ends):
    ward = Ward((), 10)
    ward.see([seen(hung=True)], 0)
    ward.see([seen(**then)], 1)
    assert returns_at(ward, ends) == ends + 10


def test_a_driver_that_cannot_vouch_for_a_gpu_means_a_longer_wait_after_an_xid():
    ward = Ward((), 10)
    ward.see([seen(xids=(74,), vitals=OLD_DRIVER)], 0)
    assert returns_at(ward, 1, vitals=OLD_DRIVER) == 321


def test_time_in_which_nobody_looked_does_not_count():
    ward = Ward((), 10)
    ward.see([seen(xids=(79,))], 0)
    ward.see([seen()], 1)
    assert returns_at(Ward(ward.charts.values(), 10), 100) == 110
    ward.look_away()
    assert returns_at(ward, 100) == 110


def test_a_card_keeps_its_name_when_the_one_before_it_falls_off_the_list():
    ward = Ward((), 10)
    ward.see([seen(0), seen(1)], 0)
    moved_up = [seen(0, gpu=card(0, uuid="GPU-1"))]
    ward.see(moved_up, 1)
    assert ward.gpus == (card(0), card(1)) and reasons(ward) == ["Lost", ""]
    ward.see(moved_up, 4000)
    assert ward.gpus == (card(1),)


def test_a_card_that_has_yet_to_answer_after_a_restart_is_as_it_was():
    ward = Ward((), 10)
    ward.see([seen(0, gpu=card(0, nvlink_group=0)), seen(1, gpu=card(1, nvlink_group=0))], 0)
    before = dict(ward.charts)
    ward.see([seen(0), Sighting(index=1)], 1)
    assert ward.charts == before


def test_a_stored_file_is_read_in_its_own_boot_only(tmp_path):
    memory = health_file.load(SAMPLE, "boot")
    assert [(chart.gpu.uuid, chart.reason, chart.relapses) for chart in memory.charts] == [
        ("GPU-0", "Xid", 2)
    ]
    assert [str(outage) for outage in memory.outages] == ["gpu-0 is sick: the driver reported Xid 79"]
    assert health_file.load(SAMPLE, "another") == health_file.Memory()
    health_file.save(tmp_path / "copy", "boot", memory)
    assert health_file.load(tmp_path / "copy", "boot") == memory


@pytest.mark.parametrize("damaged", [b"", b"\xff", SAMPLE.read_bytes()[:90], b'{"version": 1}'])
def test_a_damaged_file_is_passed_over(tmp_path, damaged, caplog):
    (tmp_path / "file").write_bytes(damaged)
    assert health_file.load(tmp_path / "file", "boot") == health_file.Memory()
    assert "judged afresh" in caplog.text
