"""The rules of the log, driven by a seeded simulation with no store and no clock."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from horosign._swarm import ranges, rules
from horosign._swarm.records import Ballot, Message, Report, Verdict

LIMITS = rules.Limits(patience=30)
FIRST = Verdict(previous="run", snapshots=[[0, 0]] * 4)
sets = st.sets(st.integers(0, 30))


def of(places):
    return ranges.union([[place, place + 1] for place in places])


def places(pairs):
    return {place for first, end in pairs for place in range(first, end)}


@given(sets, sets, st.integers(0, 40))
def test_ranges_behave_as_sets(a, b, count):
    assert ranges.union(of(a), of(b)) == of(a | b)
    assert ranges.without(of(a), of(b)) == of(a - b)
    assert places(ranges.within(of(a), of(b))) == a & b
    assert ranges.take(of(a), count) == of(sorted(a)[:count])
    assert ranges.size(of(a)) == len(a)


def turn(previous, inbox, seconds=0.1, writer=0):
    """As it is stored and read back."""
    draft = rules.read(previous, inbox, seconds, writer, LIMITS)
    return Verdict.decode(rules.decide(draft, seconds, LIMITS).text)


def vote(part, length=1.0, speed=1.0):
    return Message(
        Report("training", speed=speed, step_seconds=0.1), ballot=Ballot(part, 0, length)
    )


def running(*speeds):
    """A run in which every site has voted on every part."""
    head = turn(FIRST, {n: [Message(name=f"s{n}")] for n in range(len(speeds))})
    for part in range(4):
        head = turn(head, {n: [vote(part, speed=speed)] for n, speed in enumerate(speeds)})
    return head


def test_the_ballots_of_a_site_that_leaves_wait_for_no_others():
    head, message = running(1.0, 1.0), vote(0)
    leaving = replace(message, report=replace(message.report, is_leaving=True))
    drafts = (rules.read(head, {0: [own]}, 0.0, 0, LIMITS) for own in (message, leaving))
    assert [rules.delay(draft, 0.0, 0.0, LIMITS) > 0 for draft in drafts] == [True, False]


def test_steps_are_granted_up_to_the_plans_and_return_from_a_site_that_leaves():
    asking = Message(Report(data=[10, 0, 12], steps_asked=8))
    head = turn(running(1.0, 1.0), {0: [asking], 1: [asking]})
    assert [site.steps_granted for site in head.sites.values()] == [8, 4]
    head = turn(head, {0: [Message(replace(asking.report, steps=5), leaves="it was stopped")]})
    assert (head.sites[1].steps_granted, head.free_steps, head.is_data_done) == (7, 0, False)
    assert turn(head, {1: [Message(replace(asking.report, steps=7))]}).is_data_done


def test_shares_follow_speed_and_a_late_ballot_counts_at_its_parts_next_turn():
    head = turn(running(3.0, 1.0), {0: [vote(0, speed=3.0)]})
    assert [(own.site, own.share) for own in head.counted] == [(0, 0.75)]
    head = turn(head, {0: [vote(1, speed=3.0)], 1: [vote(0)]})
    for part in (2, 3, 0):
        assert [own.site for own in head.counted] == [0]
        head = turn(head, {0: [vote(part, speed=3.0)]})
    assert head.part == 0
    assert [(own.site, own.share) for own in head.counted] == [(0, 0.75), (1, 0.25)]


def test_a_turn_waits_for_the_living_but_only_for_half_its_usual_time():
    head = running(1.0, 1.0)
    both, one = ({n: [vote(0)] for n in range(count)} for count in (2, 1))
    assert rules.delay(rules.read(head, both, 0, 0, LIMITS), 0, 0, LIMITS) == 0
    draft = rules.read(head, one, 0, 0, LIMITS)
    assert rules.has_quorum(draft, LIMITS)
    assert rules.delay(draft, 0, 0, LIMITS) == head.usual_seconds / 2
    assert rules.delay(draft, 1, head.usual_seconds / 2, LIMITS) == 0


def test_a_site_that_stops_voting_loses_its_share_at_once_and_its_place_later():
    head = running(1.0, 1.0)
    for number in range(12):
        head = turn(head, {0: [vote(number % 4)]})
    assert head.counted[0].share == 1 and 1 in head.sites
    for number in range(30):
        head = turn(head, {0: [vote(number % 4)]}, seconds=1)
    assert list(head.sites) == [0] and head.former[0].cause == "silent"


def test_an_outage_of_the_store_makes_no_site_look_silent():
    assert list(turn(running(1.0, 1.0), {0: [vote(0)]}, seconds=3600).sites) == [0, 1]


@pytest.mark.parametrize(("length", "is_left_out"), [(8, False), (1 / 100, False), (30, True)])
def test_only_a_ballot_that_is_far_longer_is_left_out(length, is_left_out):
    head = turn(running(1.0, 1.0, 1.0), {0: [vote(0)], 1: [vote(0)], 2: [vote(0, length)]})
    assert [own.site for own in head.counted] == [0, 1, 2][: 3 - is_left_out]
    assert [own.cause for own in head.former] == ["outlier"] * is_left_out
    assert sum(own.share for own in head.counted) == pytest.approx(1)


def test_a_ballot_of_no_length_holds_nothing_up():
    head = turn(FIRST, {n: [Message(name=f"s{n}")] for n in range(3)})
    head = turn(head, {0: [vote(0, 0.0)], 1: [vote(0, 0.0)], 2: [vote(0, 100)]})
    assert [own.site for own in head.counted] == [0, 1]


def test_newcomers_that_are_warming_up_do_not_make_an_old_site_an_outlier():
    old = Message(Report("training", steps=1000), ballot=Ballot(0, 0, 100.0))
    head = turn(running(1.0, 1.0, 1.0), {0: [old], 1: [vote(0)], 2: [vote(0)]})
    assert len(head.counted) == 3


def test_a_writer_on_a_slow_link_hands_over_and_gives_up_on_no_site_that_it_has_not_read():
    reports = (Report("training", fetch_seconds=seconds) for seconds in (1.0, 0.3, 0.2))
    head = turn(running(1.0, 1.0, 1.0), {n: [Message(own)] for n, own in enumerate(reports)})
    assert head.writer == 2
    draft = replace(rules.read(head, {0: [vote(0)]}, 1, 0, LIMITS), clock=head.clock + 60)
    assert list(rules.decide(draft, 1, LIMITS, unsure={0, 1}).sites) == [0, 1]


def test_a_first_ballot_waits_until_it_can_be_compared():
    head = turn(FIRST, {n: [Message(name=f"s{n}")] for n in range(3)})
    head = turn(head, {2: [vote(0, 100)]})
    assert not head.counted
    head = turn(head, {0: [vote(0)], 1: [vote(0)]})
    assert [own.site for own in head.counted] == [0, 1] and head.former[0].number == 2


def test_the_sixty_fifth_site_is_refused_unless_nobody_else_is_left_to_write():
    full = turn(FIRST, {n: [Message(name="s")] for n in range(64)})
    refused, let_in = (turn(full, {64: [Message(name="late")]}, writer=own) for own in (0, 64))
    assert 64 not in refused.sites and refused.former[0].cause == "full"
    assert 64 in let_in.sites and len(let_in.sites) == 64


def test_buffers_that_come_one_after_another_get_the_shares_of_a_mean():
    head, mean = running(1.0, 1.0, 2.0), 100.0
    for site, (speed, value) in enumerate([(1.0, 4.0), (1.0, 8.0), (2.0, 2.0)]):
        head = turn(head, {site: [vote(rules.BUFFERS, 0.0, speed)]})
        mean += head.counted[0].share * (value - mean)
    assert mean == pytest.approx(4.0)


class Simulated:
    """A site that trains on one place a step, and whose messages arrive late."""

    def __init__(self, number):
        self.number, self.is_alive = number, True
        self.report = Report("training", speed=1.0, step_seconds=0.1, data=[100, 3])
        self.on_the_way, self.sent = [Message(self.report, name="s")], 1
        self.outstanding, self.counted_at, self.trained = {}, [0] * 4, []

    def step(self, head, uses):
        for own in head.counted:
            if own.site == self.number:
                message, self.counted_at[head.part] = self.outstanding.pop(head.part)
                assert message == own.message
        if (member := head.sites.get(self.number)) is None:
            return
        if at_hand := sorted(places(member.held) - set(self.trained)):
            self.trained.append(at_hand[0])
            uses[at_hand[0]] += 1
        self.report = replace(self.report, asked=len(self.trained) + 5)
        ballot = None if head.due in self.outstanding else Ballot(head.due, 0, 1.0)
        if ballot:
            self.outstanding[ballot.part] = self.sent, len(self.trained)
        done = of(self.trained[: min(self.counted_at)])
        self.on_the_way.append(Message(self.report, ballot=ballot, done=done))
        self.sent += 1


@pytest.mark.parametrize("has_faults", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_all_data_is_done_and_only_a_fault_repeats_any(seed, has_faults):
    chance, head, uses = random.Random(seed), FIRST, [0] * 300
    everyone, counted = [], set()
    while not head.is_data_done:
        assert head.turn < 5000
        alive = [site for site in everyone if site.is_alive]
        if not alive or (len(alive) < 5 and chance.random() < 0.05):
            everyone.append(Simulated(len(everyone)))
        if has_faults and alive and chance.random() < 0.05:
            chance.choice(alive).is_alive = False
        inbox = {}
        for site in everyone:
            if site.is_alive:
                site.step(head, uses)
            is_new = site.number >= head.next_site
            count = len(site.on_the_way) if is_new else chance.randint(0, len(site.on_the_way))
            inbox[site.number], site.on_the_way = site.on_the_way[:count], site.on_the_way[count:]
        previous, head = head, turn(head, inbox, seconds=chance.random())
        assert (head.previous, head.turn) == (previous.digest, previous.turn + 1)
        held = [head.free, *(site.held for site in head.sites.values())]
        assert sum(map(ranges.size, held)) == ranges.size(head.undone)  # No place has two owners.
        assert sum(own.share for own in head.counted) <= 1 + 1e-9
        for own in head.counted:
            assert (own.site, own.message) not in counted
            assert rules.is_needed(previous, own.site, own.message)
            assert not rules.is_needed(head, own.site, own.message)
            counted.add((own.site, own.message))
    safe = {own for site in everyone for own in site.trained[: min(site.counted_at)]}
    assert safe == set(range(300))
    assert (max(uses) > 1) == has_faults
