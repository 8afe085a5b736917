"""The binding of yoke::plan."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import yoke

GIB = 1 << 30
CARDS = [yoke.DeviceInfo(name, size * GIB, uuid=name) for name, size in [("a", 24), ("b", 12)]]


def taught(work: yoke.Workload) -> yoke.ThroughputWeighted:
    """Returns a policy that has seen the second card take three times as long."""
    policy = yoke.ThroughputWeighted()
    for _ in range(5):
        first, second = yoke.plan(policy, CARDS, work)
        timings = [yoke.Timing(0, first, first * 1e-3), yoke.Timing(1, second, second * 3e-3)]
        policy.observe(CARDS, work, timings)
    return policy


def test_each_policy_gives_its_split() -> None:
    work = yoke.Workload(120)
    assert yoke.plan(yoke.EqualSplit(), CARDS, work) == [60, 60]
    assert yoke.plan(yoke.MemoryWeighted(), CARDS, work) == [80, 40]
    assert yoke.plan(yoke.FixedWeights([1, 5]), CARDS, work) == [20, 100]
    assert yoke.plan(yoke.FixedWeights.parse(" 3, 1\r\n"), CARDS, work) == [90, 30]
    assert yoke.plan(taught(work), CARDS, work) == [90, 30]
    assert yoke.expected_seconds(taught(work), CARDS, work, [90, 30]) == pytest.approx(0.09, 0.02)
    assert yoke.expected_seconds(yoke.EqualSplit(), CARDS, work, [60, 60]) is None


def test_a_workload_reaches_the_planner_whole() -> None:
    equal = yoke.EqualSplit()
    assert yoke.plan(equal, CARDS, yoke.Workload(34, bytes_per_item=GIB)) == [22, 12]
    assert yoke.plan(equal, CARDS, yoke.Workload(4, cost_prefix=[0, 9, 12, 15, 18])) == [1, 3]
    assert yoke.plan(yoke.FixedWeights([99, 1]), CARDS, yoke.Workload(10, min_share=2)) == [8, 2]
    assert yoke.plan(equal, CARDS, yoke.Workload(100, min_gain=0.1, previous=[52, 48])) == [52, 48]
    assert yoke.max_items(CARDS, yoke.Workload(0, bytes_per_item=GIB, fixed_bytes=GIB)) == 34


def test_a_policy_can_be_written_in_python() -> None:
    class ByName:
        def weights(self, devices: list[yoke.DeviceInfo], _work: yoke.Workload) -> list[float]:
            return [3 if device.name == "b" else 1 for device in devices]

    class SlowToStart:
        def costs(self, _devices: object, _work: object) -> list[yoke.Cost]:
            return [yoke.Cost(0, 1), yoke.Cost(20, 1)]

    class AllOnFirst:
        def split(self, _devices: object, work: yoke.Workload) -> list[int]:
            return [work.items, 0]

    plans = [yoke.plan(p(), CARDS, yoke.Workload(40)) for p in (ByName, SlowToStart, AllOnFirst)]
    assert plans == [[10, 30], [30, 10], [40, 0]]


@pytest.mark.parametrize("answer", [[1], [1, -1], [1, float("nan")], "11", None])
def test_a_bad_answer_from_a_policy_is_refused(answer: object) -> None:
    policy = type("Bad", (), {"weights": lambda *_: answer})()
    with pytest.raises(yoke.InvalidArgument, match="weight"):
        yoke.plan(policy, CARDS, yoke.Workload(10))


def test_a_policys_own_exception_comes_through() -> None:
    with pytest.raises(ZeroDivisionError):
        yoke.plan(type("Bad", (), {"weights": lambda *_: 1 / 0})(), CARDS, yoke.Workload(10))


def test_errors_are_exceptions() -> None:
    with pytest.raises(yoke.CapacityError, match="at most 36 items") as caught:
        yoke.plan(yoke.EqualSplit(), CARDS, yoke.Workload(40, bytes_per_item=GIB))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.needed, error.available) == (40 * GIB, [24 * GIB, 12 * GIB])
    with pytest.raises(yoke.NoDeviceError):
        yoke.plan(yoke.EqualSplit(), [], yoke.Workload(1))
    with pytest.raises(ValueError, match="cost_prefix"):
        yoke.plan(yoke.EqualSplit(), CARDS, yoke.Workload(2, cost_prefix=[0, 2, 1]))
    with pytest.raises(yoke.InvalidArgument, match="no policy"):
        yoke.plan("equal", CARDS, yoke.Workload(1))


def test_speeds_are_saved_and_loaded(tmp_path: Path) -> None:
    work = yoke.Workload(120, name="größe 1")
    taught(work).save(tmp_path / "speeds")
    text = (tmp_path / "speeds").read_text()
    for policy in (
        yoke.ThroughputWeighted.load(tmp_path / "speeds"),
        yoke.ThroughputWeighted.loads(text.replace("\n", "\r\n\r\n")),
    ):
        assert yoke.plan(policy, CARDS, work) == [90, 30]
        assert policy.dumps() == text
    (tmp_path / "damaged").write_bytes(b"\xff\xfe\n")
    with pytest.raises(yoke.InvalidArgument, match="damaged"):
        yoke.ThroughputWeighted.load(tmp_path / "damaged")


def test_the_first_format_of_speeds_opens() -> None:
    file = Path(__file__).parents[2] / "tests/plan/speeds-v1.txt"
    assert yoke.ThroughputWeighted.load(file).dumps() == file.read_text()


def test_importing_yoke_does_not_import_torch() -> None:
    subprocess.run(
        [sys.executable, "-c", "import sys, yoke; assert 'torch' not in sys.modules"], check=True
    )
