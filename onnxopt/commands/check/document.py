"""A TOML file as people save it, which can be added to without disturbing what is there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import charset_normalizer
import tomlkit
from tomlkit.exceptions import TOMLKitError

from onnxopt.errors import InputError
from onnxopt.storage.files import atomic_write

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_COMMENT_OR_STRING = re.compile(r"#.*|'''[\s\S]*?'''|\"\"\"[\s\S]*?\"\"\"|'[^'\n]*'|(\"(?:[^\"\\\n]|\\.)*\")")
_BACKSLASH = re.compile(r'(\\(?:[\\"]|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}))|\\')
_ESCAPE = re.compile(r"\\(.)")
_CONTROLS = {"b": 8, "t": 9, "n": 10, "f": 12, "r": 13, "e": 27}


@dataclass(frozen=True)
class Document:
    """The text keeps its line ends, and is saved in the encoding that it came in."""

    path: Path
    text: str
    encoding: str = "utf-8"

    @staticmethod
    def read(path: Path) -> Document:
        try:
            raw = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        # With no chunk to sample, the language is not guessed, which goes wrong on a few names in mixed scripts.
        found = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, steps=1, chunk_size=0).best()
        if found is None:
            raise InputError(f"{path} is not text. Save it as UTF-8.")
        return Document(path, str(found), "utf-8-sig" if found.bom and found.encoding == "utf_8" else found.encoding)

    def parse(self) -> dict[str, Any]:
        text = re.sub(r"\r\n?", "\n", self.text)
        try:
            return tomlkit.parse(_COMMENT_OR_STRING.sub(_keep_backslashes, text)).unwrap()
        except (TOMLKitError, ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is not valid TOML: {error}. Correct it.") from error

    def with_table(self, header: str, table: Mapping[str, object]) -> Document:
        """The same text, followed by one more entry of the array of tables `header`."""
        newline = match[0] if (match := re.search(r"\r\n?|\n", self.text)) else "\n"
        body = tomlkit.dumps({key: _inline(value) for key, value in table.items()})
        lines = ["", f"[[{header}]]", *_ESCAPE.sub(_by_number, body).split("\n")]
        ending = "" if self.text.endswith(("\r", "\n")) else newline
        return replace(self, text=self.text + ending + newline.join(lines))

    def save(self) -> None:
        try:
            raw = self.text.encode(self.encoding)
        except UnicodeEncodeError as error:
            lacking = error.object[error.start]
            raise InputError(f"{self.path} is in {self.encoding}, which lacks {lacking!r}. Save it as UTF-8.") from None
        with atomic_write(self.path.resolve()) as stream:
            stream.write(raw)


def _keep_backslashes(token: re.Match[str]) -> str:
    r"""In "models\tiny.onnx" the writer means a separator, not a tab. Only \\, \" and \uXXXX stay escapes."""
    return _BACKSLASH.sub(lambda found: found[1] or r"\\", token[0]) if token[1] else token[0]


def _by_number(escape: re.Match[str]) -> str:
    r"""Write a tab as \u0009, since \t would be read back as a separator and a letter."""
    return f"\\u{_CONTROLS[escape[1]]:04X}" if escape[1] in _CONTROLS else escape[0]


def _inline(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(each) for key, each in value.items()})
    return table
