"""The user's feeds, which are read one at a time and kept in the scratch folder."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.data import Sample, left_out
from onnxopt.runtime.runner import Feed

ENOUGH = 12
_HELD_BACK_EVERY, _MOST_HELD_BACK = 4, 64


@dataclass(frozen=True)
class Samples:
    calibration: Sequence[Path]
    held_back: Sequence[Path]
    """No step, weight or bias is fitted to these. A single feed has to serve as both."""
    repeats: int
    """How many feeds were dropped as copies, which would have flattered the error on those held back."""
    refused: Sequence[str]
    """A warning for each feed that the model refuses."""

    @property
    def count(self) -> int:
        return len({*self.calibration, *self.held_back})

    @staticmethod
    def of(feeds: Iterable[Feed], folder: Path, refusals: Callable[[list[Path]], Mapping[Path, str]]) -> Samples:
        """`refusals` gives the cause for each file that the model refuses. Those are left out, unless all are."""
        files: dict[Path, Feed] = {}
        count = 0
        for feed in feeds:
            content = pickle.dumps(sorted(feed.items(), key=lambda item: item[0]))
            file = folder / hashlib.sha256(content).hexdigest()
            file.write_bytes(content)
            files.setdefault(file, Sample.of({}, feed.origin) if isinstance(feed, Sample) else {})  # only its name
            count += 1
        causes = refusals(list(files))
        if len(causes) == len(files):
            causes = {}
        distinct = [file for file in files if file not in causes]
        every = max(_HELD_BACK_EVERY, len(distinct) // _MOST_HELD_BACK)
        held_back = distinct[every - 1 :: every][:_MOST_HELD_BACK] or distinct[-1:]
        calibration = [file for file in distinct if file not in held_back] or distinct
        return Samples(
            calibration, held_back, count - len(files), [left_out(files[f], why) for f, why in causes.items()]
        )


def read(file: Path) -> dict[str, Any]:
    """A feed or a model's outputs, from a file that this process or its child wrote."""
    return dict(pickle.loads(file.read_bytes()))


def spread(files: Sequence[Path], most: int) -> list[Path]:
    """At most so many, from all over the list."""
    count = min(most, len(files))
    return [files[index * len(files) // count] for index in range(count)]
