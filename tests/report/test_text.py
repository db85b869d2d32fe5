import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxopt.report.json import dumps
from onnxopt.report.text import byte_size, table


def test_names_stay_plain_text_and_columns_line_up():
    rows = [("\x1b[31m[b]\n", 1), ("名前", 100), ("a reason that runs on and on",)]
    assert table(["Name", "N"], rows).splitlines() == [
        "Name             N",
        "-------------  ---",
        "\\x1b[31m[b]\\n    1",
        "名前           100",
        "a reason that runs on and on",
    ]


def test_byte_sizes():
    assert list(map(byte_size, [0, 999, 999_999, 2.4e9])) == ["0 B", "999 B", "1 MB", "2.4 GB"]


def test_json_has_the_schema_the_fields_and_the_properties():
    @dataclass
    class Result:
        path: Path
        errors: tuple
        hidden: int = field(default=0, repr=False)

        @property
        def passed(self):
            return True

    text = dumps(Result(Path("a"), (np.float32(0.5), np.inf)))
    assert json.loads(text) == {"schema": 1, "path": "a", "errors": [0.5, None], "passed": True}
