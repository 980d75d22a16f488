"""A run's `live` folder: heartbeats, requests for captures, and claims to send an alert.

None of it is data, and it may be deleted. Names say nearly everything, so one listing reads it all.
"""

import contextlib
import dataclasses
import json
import re
import secrets
import time
from collections.abc import Sequence

from numscope.schema.live import Heartbeat, Request
from numscope.store import layout
from numscope.store.filesystem.files import Files

_BEAT = re.compile(r"r(\d+)-a(\d+)-s(\d+)-t(\d+)-p(\d+)-(running|closed|failed|terminated)")


class LiveStatus:
    def __init__(self, files: Files, run: str) -> None:
        self._files, self._folder = files, f"{layout.run_folder(run)}/live"
        self._last_beat: str | None = None

    def beat(self, beat: Heartbeat) -> None:
        place = f"r{beat.rank}-a{beat.attempt}-s{beat.step}"
        times = f"t{beat.time * 1000:.0f}-p{beat.progress * 1000:.0f}"
        path = f"{self._folder}/beats/{place}-{times}-{beat.state}"
        self._files.create(path)
        if self._last_beat not in (None, path):
            self._files.remove(str(self._last_beat))
        self._last_beat = path

    def heartbeats(self) -> list[Heartbeat]:
        """Return each rank's latest heartbeat."""
        beats = []
        for name in self._files.names(f"{self._folder}/beats"):
            if match := _BEAT.fullmatch(name):
                rank, attempt, step, now, progress = map(int, match.groups()[:5])
                state = match[6]
                beats.append(Heartbeat(rank, attempt, step, now / 1000, progress / 1000, state))  # type: ignore[arg-type]
        beats.sort(key=lambda beat: (beat.time, beat.state != "running"))
        return sorted({beat.rank: beat for beat in beats}.values(), key=lambda beat: beat.rank)

    def ask(self, request: Request) -> str:
        name = f"{time.time():.0f}-{secrets.token_hex(4)}"
        text = json.dumps(dataclasses.asdict(request))
        self._files.create(f"{self._folder}/requests/{name}", text.encode())
        return name

    def requests(self) -> list[str]:
        return self._files.names(f"{self._folder}/requests")

    def request(self, name: str) -> Request:
        given = json.loads(self._files.read(f"{self._folder}/requests/{name}"))
        return Request(int(given["steps"]), tuple(map(str, given["include"])), bool(given["raw"]))

    def answer(self, name: str, **answer: int | str) -> dict[str, int | str]:
        """Answer a request, and return the first answer that any rank gave."""
        self._files.create(f"{self._folder}/answers/{name}", json.dumps(answer).encode())
        return self.answer_to(name) or answer

    def answer_to(self, name: str) -> dict[str, int | str] | None:
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self._files.read(f"{self._folder}/answers/{name}"))
        return None

    def claim(self, topic: str, order: Sequence[int] = ()) -> bool:
        """Claim to send an alert. Return False if the same claim has been made already."""
        return self._files.create(f"{self._folder}/claims/{topic}/{_claim_name(order)}")

    def is_first(self, topic: str, order: Sequence[int]) -> bool:
        claims = self._files.names(f"{self._folder}/claims/{topic}")
        return not claims or _claim_name(order) <= claims[0]


def _claim_name(order: Sequence[int]) -> str:
    return "-".join(["c", *(f"{number:012d}" for number in order)])
