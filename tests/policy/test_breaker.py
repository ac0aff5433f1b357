"""The breaker's machine, event by event. Each tuning number has a test that gives its effect."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.policy.backoff import stretched
from proxy.policy.breaker.machine import Machine, State
from proxy.policy.breaker.marks import Profile, common_path, marks_of
from proxy.policy.breaker.visit import Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending
from proxy.policy.settings import Breaker

approx = pytest.approx


class Attempt(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


def marks(path="/items", method="GET", fields=()):
    return marks_of(method, path.partition("?")[0], path, None, fields)


class Stage:
    """A machine, its clock, and what became of each request."""

    def __init__(self, **keys):
        self.machine, self.now = Machine(Breaker(**keys)), 0.0
        self.sent, self.refused = {}, {}

    def arrive(self, path="/items", repeatable=True):
        visit = Visit(marks(path), path, self.now, FOREVER, 5, repeatable, stretch=True)
        return self.ask(visit, 0)

    def ask(self, visit, retry):
        self.sent.pop(visit, None)
        may_go = self.machine.ask(visit, retry, 0.5, self.now)
        self._carry_out({} if may_go is None else {visit: may_go})
        return visit

    def end(self, visit, ending):
        self.sent[visit].ended_at = self.now
        self.machine.ended(visit, self.sent[visit], ending, self.now)
        self.machine.release.uncount(visit)
        self._carry_out({})

    def until(self, moment):
        while self.machine.next_at <= moment:
            self.now = max(self.now, self.machine.next_at)
            self._carry_out({})
        self.now = moment

    def round(self, count, ending, seconds=0.0, path="/items"):
        """So many requests, which go together and end together."""
        visits = [self.arrive(path) for _ in range(count)]
        self.until(self.now + seconds)
        for visit in visits:
            self.end(visit, ending)
        return visits

    def backlog_of(self, count, over=0.0):
        """Callers who came evenly while the port was closed. It has just opened."""
        self.machine.unreachable(began := self.now)
        visits = []
        for number in range(count):
            self.until(began + over * number / (count - 1))
            visits.append(self.arrive())
        self.machine.reachable(self.now)
        self._carry_out({})
        return visits

    def state(self, path="/items"):
        return self.machine.state_of(Visit(marks(path), path, 0, FOREVER, 5, True, True))[0]

    @property
    def in_flight(self):
        return [visit for visit, attempt in self.sent.items() if attempt.ended_at is None]

    def _carry_out(self, verdicts):
        for visit, may_go in (verdicts | self.machine.advance(self.now)).items():
            if may_go:
                self.sent[visit] = Attempt(started_at=self.now, written_at=self.now, ended_at=None)
                self.machine.streaks.sent(visit.marks, self.sent[visit])
            else:
                self.refused[visit] = self.now


def opened(**keys):
    """Its last probe has failed at 1 s."""
    stage = Stage(**keys)
    stage.round(10, Ending.FAILED)
    stage.until(1)
    stage.round(1, Ending.FAILED)
    return stage


def used_to(seconds, answers=16):
    stage = Stage()
    stage.round(answers, Ending.ANSWERED, seconds)
    return stage


def test_it_goes_from_closed_through_failing_and_open_and_back():
    stage = Stage()
    first, *_ = stage.round(9, Ending.FAILED)
    assert (stage.state(), stage.machine.state_of(first)[0]) == (State.CLOSED, State.FAILING)
    stage.round(1, Ending.FAILED)
    assert stage.state() is State.OPEN
    stage.round(1, Ending.ANSWERED)
    assert (stage.state(), stage.machine.state_of(first)[0]) == (State.CLOSED, State.CLOSED)
    assert list(stage.machine.streaks.news) == [("/items", True), ("/items", False)]


def test_failures_among_earlier_successes_do_not_lengthen_the_run_of_a_later_one():
    stage = Stage()
    earlier = [stage.arrive() for _ in range(40)]
    stage.until(0.01)
    stage.round(1, Ending.FAILED)
    for number, visit in enumerate(earlier):
        stage.end(visit, Ending.ANSWERED if number % 4 else Ending.FAILED)
    assert stage.state() is State.CLOSED


def test_a_lone_callers_retries_fall_on_a_cubic_curve_within_three_quarters_of_the_total():
    assert [stretched(n, 5, 0.5, 10, FOREVER) for n in range(1, 6)] == approx(
        [0, 0.64, 2.16, 5.12, 10]
    )
    assert stretched(5, 5, 0.5, 10, 8) == 6


def test_the_gap_between_probes_grows_with_age_and_shrinks_with_the_crowd():
    for crowd, gap in ((6, 1), (24, 0.5)):
        stage = Stage(failures=100)
        waiting = stage.round(crowd, Ending.FAILED)
        stage.until(1)
        stage.round(1, Ending.FAILED)
        for visit in waiting:
            stage.ask(visit, retry=1)
        stage.until(1 + gap - 0.001)
        assert not stage.in_flight
        stage.until(1 + gap + 0.001)
        assert len(stage.in_flight) == 1


def test_a_new_request_waits_at_most_350_ms_to_be_a_probe():
    stage = opened()
    visit = stage.arrive()
    stage.until(1.36)
    assert stage.sent[visit].started_at == approx(1.35)


def test_nobody_is_held_for_more_than_450_ms_past_max_wait():
    stage = Stage()
    stage.machine.unreachable(0)
    first = stage.arrive()
    stage.until(20)
    late = stage.arrive()
    stage.until(30)
    assert stage.refused == {first: approx(10.45), late: approx(20.45)}


def test_an_opening_is_forgotten_30_seconds_after_its_last_caller_could_have_waited():
    stage = opened()
    stage.until(40.99)
    assert stage.state() is State.OPEN
    stage.until(41.01)
    assert (stage.state(), stage.machine.watching) == (State.CLOSED, False)


def test_a_probe_succeeds_by_taking_twice_as_long_as_a_failure_and_50_ms():
    stage = Stage()
    stage.round(10, Ending.FAILED, seconds=0.1)
    stage.until(1)
    stage.arrive(), stage.arrive()
    stage.until(1.249)
    assert stage.state() is State.OPEN
    stage.until(1.251)
    assert stage.state() is State.CLOSED


@pytest.mark.parametrize(("run", "needed"), [(3, 10), (5, 15), (9, 27)])
def test_among_successes_an_outage_is_three_times_the_longest_run(run, needed):
    stage = Stage()
    stage.round(run, Ending.FAILED)
    stage.round(1, Ending.ANSWERED)
    stage.round(needed - 1, Ending.FAILED)
    assert stage.state() is State.CLOSED
    stage.round(1, Ending.FAILED)
    assert stage.state() is State.OPEN


@pytest.mark.parametrize(("successes", "needed"), [(1, 96), (11, 10)])
def test_a_long_run_counts_as_32_until_ten_more_successes_in_a_row(successes, needed):
    stage = Stage()
    stage.round(200, Ending.FAILED)
    stage.round(1, Ending.ANSWERED)
    stage.round(successes - 1, Ending.ANSWERED)
    stage.round(needed - 1, Ending.FAILED)
    assert stage.state() is State.CLOSED
    stage.round(1, Ending.FAILED)
    assert stage.state() is State.OPEN


@pytest.mark.parametrize(("answers", "state"), [(15, State.CLOSED), (16, State.OPEN)])
def test_callers_who_leave_count_once_16_answers_have_shown_what_is_usual(answers, state):
    stage = used_to(0.01, answers)
    stage.round(10, Ending.ABANDONED, seconds=2)
    assert stage.state() is state


def test_a_caller_who_outstays_those_that_left_by_a_quarter_is_sent():
    stage = used_to(0.01)
    stage.round(10, Ending.ABANDONED, seconds=2)
    asked = stage.now
    visits = [stage.arrive() for _ in range(50)]
    stage.until(asked + 5)
    assert max(stage.sent[each].started_at for each in visits) == approx(asked + 2.5)


def test_the_backlog_leaves_ten_at_first_and_two_more_for_each_prompt_answer():
    stage = Stage()
    visits = stage.backlog_of(100, over=5)
    assert stage.in_flight == visits[:10]
    stage.end(visits[0], Ending.ANSWERED)
    assert stage.in_flight == visits[1:12]


def test_with_no_answers_the_backlog_leaves_in_twice_the_time_that_it_took_to_form():
    stage = Stage()
    visits = stage.backlog_of(100, over=2)
    stage.until(10)
    assert stage.sent[visits[-1]].started_at == approx(2 + 4)


def test_failures_cut_the_limit_to_three_quarters_and_a_round_of_answers_adds_a_half():
    stage = Stage(failures=100)
    stage.backlog_of(1000, over=5)
    for _ in range(30):
        stage.end(stage.in_flight[0], Ending.ANSWERED)
    for visit in stage.in_flight[-2:]:
        stage.end(visit, Ending.FAILED)

    def answer(count):
        for _ in range(count):
            stage.end(stage.in_flight[0], Ending.ANSWERED)
        return len(stage.in_flight)

    assert [answer(40), answer(60), answer(61)] == [30, 31, 32]


def test_after_timeouts_the_limit_lets_a_queue_take_half_of_the_time_to_spare():
    """The upstream answers a hundred a second, and its timeout is 1 s."""
    stage = used_to(0.01)
    stage.round(10, Ending.TIMED_OUT, seconds=1)
    for _ in range(800):
        stage.arrive(), stage.arrive()
        stage.until(stage.now + 0.01)
        stage.end(stage.in_flight[0], Ending.ANSWERED)
    assert stage.state() is State.OVERLOADED
    assert len(stage.in_flight) == approx(55, abs=5)


@pytest.mark.parametrize(("times_each", "is_like"), [(2, True), (3, False)])
def test_a_value_that_comes_up_three_times_marks_a_kind_and_is_no_id(times_each, is_like):
    failures = [marks(f"/items?tenant={name}") for name in "abc" * times_each]
    assert Profile(failures).fits(marks("/items?tenant=z")) is is_like


def test_a_request_with_a_header_that_no_failure_had_is_unlike_them():
    assert not Profile([marks()] * 10).fits(marks(fields=[(b"Authorization", b"key")]))


def test_a_huge_head_gives_at_most_32_marks_of_each_sort():
    many = [str(number) for number in range(500)]
    target = f"/{'/'.join(many)}?{'&'.join(f'{each}=1' for each in many)}"
    found = marks(target, fields=[(each.encode(), b"") for each in many])
    assert len(found) == 4 + 32 + 33 + 32  # the rest of a query is one more


def test_ids_start_no_more_than_4096_streaks():
    stage = Stage(failures=10_000)
    for number in range(4200):
        stage.round(1, Ending.FAILED, path=f"/items/{number}")
    assert len(stage.machine.streaks.table) == 4096


@pytest.mark.parametrize(
    ("paths", "common"),
    [(["/a/1/x", "/a/2/x"], "/a/*/x"), (["/a/1", "/a/2/x"], "/a"), (["/a", "/b"], "/")],
)
def test_people_are_told_what_the_paths_have_in_common(paths, common):
    assert common_path(paths) == common


steps = st.tuples(
    st.sampled_from([0, 0, 0.01, 0.3, 3]),
    st.sampled_from(["/a/1", "/a/2", "/b"]),
    st.sampled_from([Ending.FAILED, Ending.FAILED, *Ending]),
)


@given(st.lists(steps, max_size=80), st.sampled_from([1, 3]), st.sampled_from([0, 1, 10]))
def test_every_request_gets_its_verdict_within_max_wait_and_grace(steps, failures, max_wait):
    stage, visits = Stage(failures=failures, max_wait=max_wait), []
    stage.round(16, Ending.ANSWERED, 0.01)
    for pause, path, ending in steps:
        stage.until(stage.now + pause)
        visits.append(stage.arrive(path, repeatable=path != "/b"))
        for visit in stage.in_flight[:1]:
            stage.end(visit, ending)
            if ending is Ending.FAILED and visit.retry < 5:
                stage.ask(visit, visit.retry + 1)
    stage.until(stage.now + 100)
    for visit in visits:
        decided = stage.refused[visit] if visit in stage.refused else stage.sent[visit].started_at
        assert decided <= visit.asked_at + max_wait + 0.45 + 1e-9
    assert stage.machine.next_at == FOREVER
    assert stage.machine.streaks.open_now == 0
