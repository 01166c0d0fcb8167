"""What a licence server reports of one feature, and how its tokens are split between jobs and others."""

from msgspec import Struct

UNCOUNTED = 1_000_000  # the tokens of a feature that has no limit


class Checkout(Struct, frozen=True, gc=False):
    """Tokens that one program holds, or is queued for."""

    id: str  # the same in every poll: its server, handle and start
    user: str
    host: str
    tokens: int = 1
    is_queued: bool = False
    linger: int = 0  # seconds for which the server may keep it after the program has ended


class FeatureUse(Struct, frozen=True):
    """One poll's result for one feature, summed over its servers, vendors and pools."""

    issued: int
    in_use: int  # by the server's own count, which includes `reservations` and no queued request
    checkouts: tuple[Checkout, ...] = ()
    reservations: tuple[tuple[str, int], ...] = ()  # tokens that the server sets aside, such as ("GROUP dv", 2)
    servers: tuple[str, ...] = ()
    warning: str = ""  # a server or vendor daemon that is down, although others serve the feature


class OtherHolder(Struct, frozen=True):
    """Tokens of a licence that no running job accounts for."""

    resource: str
    user: str  # empty for the server's own reservations, and for tokens that it does not list
    host: str
    tokens: float
    text: str


class LicenceStatus(Struct, frozen=True):
    """The split of a licence's tokens."""

    resource: str
    feature: str
    servers: tuple[str, ...]
    issued: int | None  # None before the first successful poll
    in_use: float  # checked out by jobs
    reserved: float  # by jobs, and not checked out
    others: float  # in use, and paired with no job
    free: float
    polled: float | None  # when the latest successful poll ended
    problem: str = ""  # why the numbers are not current. No job that needs the licence starts meanwhile
    warning: str = ""
