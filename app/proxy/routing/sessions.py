"""Recognises the turns of a session, such as an agent's or a chat's, and knows where each session's history is.

A prompt is a session's *later turn* if it starts with that session's last prompt, or if its client gives the session's
name. A prompt is known by its *marks*: the hashes of its last block, and of one just before the template's last tokens,
which the next turn may spell differently. A mark is used once, so a system prompt that many share starts no session.

A session is *active* during a turn, and afterwards for as long as most sessions pause. It does no I/O, and the caller
gives the time.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import ceil
from secrets import token_hex
from typing import TypeVar

_SESSIONS_KEPT = 16_384
_MARKS_KEPT = 4 * _SESSIONS_KEPT
_TEMPLATE_TOKENS = 16  # the most with which a chat template opens the answer
_PAUSES_KEPT = 256
_PAUSE_QUANTILE = 0.75
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 120.0
_SHARE_DECAY = 0.98  # of the sums behind `dominate`, at each request
_DOMINANT_SHARE = 0.6

_T = TypeVar("_T")


@dataclass(eq=False, slots=True)
class Session:
    id: str
    tenant: str
    tokens: int = 0  # of its last prompt
    turns: int = 0
    open_turns: int = 0
    ended_at: float = 0.0
    worker: str | None = None  # the one that gave its last answer
    counted: tuple[str, int] | None = None  # the worker and the tokens with which it is in `active_tokens`


class Sessions:
    def __init__(self) -> None:
        self.active_tokens: Counter[str] = Counter()  # of the active sessions, by worker
        self.tenants_tokens: Counter[str] = Counter()  # the same, by tenant
        self.usual_pause_s = _FIRST_PAUSE_S
        self._by_mark: OrderedDict[str, Session | None] = OrderedDict()  # None once the mark has been used
        self._by_name: OrderedDict[str, Session] = OrderedDict()
        self._pausing: OrderedDict[Session, None] = OrderedDict()  # the active ones between turns, by `ended_at`
        self._pauses: deque[float] = deque(maxlen=_PAUSES_KEPT)
        self._repeated_tokens = self._prompt_tokens = 0.0
        self._tag, self._numbers = token_hex(4), count()  # so that no other proxy's session has the same id
        self._later_turns = 0

    @property
    def dominate(self) -> bool:
        """Whether most recent prompt tokens were sessions' histories, so that a new prompt likely starts one too."""
        return self._repeated_tokens > _DOMINANT_SHARE * self._prompt_tokens

    def begin_turn(
        self, tokens: int, hashes: Sequence[str], unit: int, name: str, now: float, tenant: str = ""
    ) -> Session:
        """Returns the prompt's session, which may be new. It has one hash for every `unit` tokens."""
        session, repeated = self._continued(tokens, hashes), 0
        if session:
            repeated = session.tokens
        elif (session := self._by_name.get(name)) is None or session.open_turns:  # many users may share one name
            session = Session(f"{self._tag}-{next(self._numbers)}", tenant)
        if session.turns and not session.open_turns:
            self._note_pause(now - session.ended_at)
        self._repeated_tokens = self._repeated_tokens * _SHARE_DECAY + repeated
        self._prompt_tokens = self._prompt_tokens * _SHARE_DECAY + tokens
        session.tokens, session.turns = tokens, session.turns + 1
        self.rejoin(session)
        for mark in (*hashes[-1:], *hashes[-1 - ceil(_TEMPLATE_TOKENS / unit) :][:1]):
            _remember(self._by_mark, mark, session if repeated else self._by_mark.get(mark, session), _MARKS_KEPT)
        if name:
            _remember(self._by_name, name, session, _SESSIONS_KEPT)
        self.expire(now)
        return session

    def rejoin(self, session: Session) -> None:
        """Adds a sequence to the session's turn, as with `n` > 1 or beam search. End it like a turn."""
        session.open_turns += 1
        self._pausing.pop(session, None)

    def place(self, session: Session, worker: str) -> None:
        self._uncount(session)
        session.worker, session.counted = worker, (worker, session.tokens)
        self.active_tokens[worker] += session.tokens
        self.tenants_tokens[session.tenant] += session.tokens

    def end_turn(self, session: Session, now: float) -> None:
        session.open_turns, session.ended_at = session.open_turns - 1, now
        if not session.open_turns:
            self._pausing[session] = None

    def expire(self, now: float) -> None:
        while self._pausing:
            oldest = next(iter(self._pausing))
            if now < oldest.ended_at + self.usual_pause_s and len(self._pausing) <= _SESSIONS_KEPT:
                return
            del self._pausing[oldest]
            self._uncount(oldest)

    def _continued(self, tokens: int, hashes: Sequence[str]) -> Session | None:
        """Returns the session whose last prompt this one extends, and uses up the marks of that prompt."""
        marks = [mark for mark in hashes if mark in self._by_mark]
        session = self._by_mark[marks[-1]] if marks else None
        if session is None or tokens <= session.tokens:
            return None
        for mark in marks:
            self._by_mark[mark] = None
        return session

    def _note_pause(self, seconds: float) -> None:
        self._pauses.append(seconds)
        self._later_turns += 1
        if self._later_turns % 16 == 0:
            self.usual_pause_s = min(sorted(self._pauses)[int(_PAUSE_QUANTILE * len(self._pauses))], _LONGEST_PAUSE_S)

    def _uncount(self, session: Session) -> None:
        if session.counted:
            (worker, tokens), session.counted = session.counted, None
            self.active_tokens -= Counter({worker: tokens})
            self.tenants_tokens -= Counter({session.tenant: tokens})


def _remember(table: OrderedDict[str, _T], key: str, value: _T, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
