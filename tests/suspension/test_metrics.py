from gpuslice.controller.metrics import _of_suspension


def test_the_metrics_count_suspended_slices_waiting_wakes_and_what_the_idle_policy_did(rig):
    def value(name, **labels):
        samples = (sample for family in _of_suspension(rig.leader) for sample in family.samples)
        return sum(
            e.value for e in samples if e.name == f"gpuslice_{name}" and labels.items() <= e.labels.items()
        )

    policy = {"after": "10m", "action": "suspend"}
    rig.queue("lab", idle=policy)
    rig.start("lab-1", "lab-2")
    rig.wait(610)
    rig.queue("lab", idle=policy, limit=0.25)
    rig.call("lab-1", "lab-2", busy=True)
    rig.wait(30)
    assert value("queue_suspended_slices", queue="lab", cause="Idle") == value("queue_suspended_slices") == 1
    assert (value("queue_waiting_wakes"), value("queue_longest_wake_wait_seconds")) == (1, 30)
    assert [value("idle_actions_total", action=each) for each in ("warn", "suspend", "evict")] == [2, 2, 0]
    rig.end("lab-1")
    rig.settle()
    assert value("wake_wait_duration_seconds_count") == 2
    assert round(value("wake_wait_duration_seconds_sum")) == 30
