"""What a loader asks of its site: work from the run, and a wait for more."""

from horosign._swarm.data import Appetite, check_plan
from horosign._swarm.ranges import Ranges
from horosign._swarm.records import Plan
from horosign._swarm.site import Site


def declare(site: Site, plan: Plan, appetite: Appetite) -> tuple[str, int]:
    """Gives the run's id, and the samples in the steps by which the run counts."""
    check_plan(site.head, plan, site.store.name)
    site.plan, site.appetite, site.fed = plan, appetite, 0
    site.stay.share.unfeed()
    site.send_and_wait("telling the others of the data")
    return site.run.id, site.head.step_samples


def _has_places(site: Site) -> bool:
    share, number = site.stay.share, site.stay.number
    if not site.store.is_away:
        share.stop_borrowing()
    elif not share.at_hand(site.head, number):
        share.borrow(site.head, number, site.appetite.batch * (1 + site.appetite.ahead))
    return bool(share.at_hand(site.head, number))


def _may_step(site: Site) -> bool:
    head, stay = site.head, site.stay
    if site.plan is None or not site.plan.steps:
        return True
    granted = head.sites[stay.number].steps_granted if stay.number in head.sites else 0
    if site.store.is_away:  # It goes on unasked, with its part of the steps that are left.
        granted += head.free_steps // max(len(head.sites), 1)
    return stay.steps < granted


def _wait_for_work(site: Site, *, needs_places: bool = True, to_the_end: bool = True) -> bool:
    """Says whether there is any. Unless it waits `to_the_end`, it gives up once none is free."""
    stay, share = site.stay, site.stay.share

    def has_work() -> bool:
        return _may_step(site) and (not needs_places or _has_places(site))

    def can_go_on() -> bool:
        head = site.head
        is_out = not (has_work() or head.has_free_work)
        if is_out and to_the_end:
            share.stepped(stay.steps)  # The script has had these, and asks for more without a step.
        share.counted(min(stay.counted_at))
        site.ask_for_work(needs_places)
        if has_work() or head.is_data_done or (is_out and not to_the_end):
            return True
        if share.done or (share.asked, share.steps_asked) != stay.told:
            site.send()
        return is_out and site.has_uncounted_steps

    while not has_work():
        site.wait(can_go_on, "waiting for data, or for the other sites to finish theirs")
        if not has_work() and not site.head.has_free_work:
            if site.head.is_data_done or not to_the_end:
                return False
            site.have_steps_counted()
            stay.told = None
    return True


def has_more(site: Site, needs_places: bool) -> bool:
    """Whether another batch can follow without a wait for the other sites to finish."""
    return _wait_for_work(site, needs_places=needs_places, to_the_end=False)


def goes_on(site: Site, needs_places: bool) -> bool:
    """Wait until this site has another batch, or the run is done."""
    return _wait_for_work(site, needs_places=needs_places)


def begin_loop(site: Site) -> None:
    """Batches that the script has only looked at, before it began to train, are drawn again."""
    if site.fed and not site.has_begun_to_train:
        site.stay.share.unfeed()
        site.ticket, site.fed = site.ticket + 1, 0


def new_ticket(site: Site) -> int | None:
    """That for feeding what is drawn next, or None if all the data is done."""
    if site.has_seen_end:
        raise ValueError(
            "this site has been through all of the run's data; one loop over swarm.loader() "
            "covers every epoch, so pass epochs= there rather than loop again"
        )
    site.stay.share.put_back()
    site.ticket += 1
    site.has_seen_end = not _wait_for_work(site)
    return None if site.has_seen_end else site.ticket


def draw(site: Site) -> Ranges:
    """The places of one batch of all ranks, or none if none are at hand. It does not wait."""
    if not _has_places(site):
        return ()
    return site.stay.share.draw(site.head, site.stay.number, site.appetite.batch)


def feed(site: Site, ticket: int, places: Ranges, samples: int) -> bool:
    if is_valid := ticket == site.ticket and goes_on(site, needs_places=False):
        site.stay.share.feed(places)
        site.fed += samples
    return is_valid
