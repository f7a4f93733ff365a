import pytest

from steering.progress import ProgressBar, WorkMeter


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("tqdm.std.time", clock)
    return clock


def test_a_bar_gives_no_time_left_while_the_wait_for_its_first_results_would_decide_it(clock):
    with ProgressBar("Training", 10_000, "sentences", stays=True) as bar:
        clock.now = 13
        bar.update()  # At this pace the rest would take 36 hours.
        assert str(bar).endswith("Training, 1/10,000 sentences")

        clock.now = 100
        bar.update(999)
        assert str(bar).endswith("1,000/10,000 sentences, 15 min left")


def test_a_resumed_bar_goes_by_the_work_of_this_round(clock):
    with ProgressBar("Writing", 100, "rows", initial=80, stays=True) as bar:
        clock.now = 10
        bar.update(10)
        assert str(bar).endswith("90/100 rows, 10 s left")


def test_work_past_its_estimate_keeps_the_bar_short_of_its_end(clock, capsys):
    meter = WorkMeter()
    with meter.showing("Refining", 100):
        clock.now = 60
        meter.add(150)
    meter.add(1)

    assert meter.done == 151
    assert " 97%|" in capsys.readouterr().err
