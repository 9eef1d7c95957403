"""Combining two changes that were made to one state value at the same time."""

from typing import Any

ABSENT: Any = object()


class Unmergeable(Exception):
    pass


def merge(base: Any, ours: Any, theirs: Any, *, ours_win: bool) -> Any:
    """Appends to a list, and changes to different keys of a dict, both survive. Anything else is a clash."""
    if ours == base:
        return theirs
    if theirs == base:
        return ours
    if type(ours) is type(theirs) is list:
        common = base if type(base) is list else []
        if ours[: len(common)] == common:
            return theirs + ours[len(common) :]
    elif type(ours) is type(theirs) is dict:
        shared = base if type(base) is dict else {}
        merged = {
            key: merge(shared.get(key, ABSENT), ours.get(key, ABSENT), theirs.get(key, ABSENT), ours_win=ours_win)
            for key in theirs | ours
        }
        return {key: value for key, value in merged.items() if value is not ABSENT}
    # Equal numbers are no agreement: two increments of one counter look just like that.
    if ours_win or (ours == theirs and type(ours) not in (int, float)):
        return ours
    raise Unmergeable
