"""Learns, from the requests seen so far, which shapes ask for devices and how often."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

from reserver.model.specs.request import Request
from reserver.scheduler.state.request_shape import RequestShape

_SHAPES_COUNTED = 1024
_SHAPES_IN_MIX = 64
_REJECTIONS_REMEMBERED = 4096
# These count requests.
_FIRST_REVIEW = 16
_REVIEW_EVERY = 4096
_HALF_LIFE = 8192
# A new mix makes every ranking start again, so at least this share of the mix must change.
_LEAST_CHANGE = 0.05


class RequestMix:
    def __init__(self) -> None:
        # The commonest shapes, each with its share, as of the last review that changed them.
        self.shapes: list[tuple[RequestShape, float]] = []
        self._shares: dict[Hashable, float] = {}
        self._counts: dict[Hashable, float] = {}
        self._by_key: dict[Hashable, RequestShape] = {}
        self._rejected: OrderedDict[Hashable, Request] = OrderedDict()
        self._seen = self._reviewed = 0
        self._review_at = _FIRST_REVIEW

    def count(self, request: Request, shape: RequestShape, rejected: bool) -> None:
        """A request that was rejected recently is being tried again, and is not counted twice."""
        name = _identity(request)
        if name in self._rejected:
            self._rejected.move_to_end(name)
            return
        if rejected:
            # The entry holds the request, so that no other object can take its id.
            self._rejected[name] = request
            if len(self._rejected) > _REJECTIONS_REMEMBERED:
                self._rejected.popitem(last=False)
        if shape.key not in self._counts and len(self._counts) >= _SHAPES_COUNTED:
            self._counts = self._commonest(_SHAPES_COUNTED // 2)
            self._by_key = {key: self._by_key[key] for key in self._counts}
        self._by_key.setdefault(shape.key, shape)
        self._counts[shape.key] = self._counts.get(shape.key, 0) + 1
        self._seen += 1

    def review(self, hosts: int) -> bool:
        """Whether the mix changed. A larger fleet costs more to rank again, so it waits longer."""
        if self._seen < self._review_at:
            return False
        self._review_at = self._seen + min(3 * self._seen, max(_REVIEW_EVERY, hosts))
        counts = self._commonest(_SHAPES_IN_MIX)
        fading = 0.5 ** ((self._seen - self._reviewed) / _HALF_LIFE)
        self._counts = {key: count * fading for key, count in self._counts.items()}
        self._reviewed = self._seen
        total = sum(counts.values())
        shares = {key: count / total for key, count in counts.items()}
        kept = sum(min(share, self._shares.get(key, 0)) for key, share in shares.items())
        if 1 - kept < _LEAST_CHANGE:
            return False
        self._shares = shares
        self.shapes = [(self._by_key[key], share) for key, share in shares.items()]
        return True

    def _commonest(self, most: int) -> dict[Hashable, float]:
        return dict(Counter(self._counts).most_common(most))


def _identity(request: Request) -> Hashable:
    """Identify a request across retries. A queued one is reread each time, so use its value."""
    if request.key:
        return request.project, request.key
    return repr(request) if request.queue_for else id(request)
