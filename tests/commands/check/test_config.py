import random
import unicodedata
from pathlib import Path

import pytest

from onnxopt.commands.check import config
from onnxopt.errors import InputError
from onnxopt.options import FLAGS

FORMAT_1 = Path(__file__).parent / "format1" / "onnxopt.toml"
ACCENTED = "mes modèles/tiny réseau.onnx"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("models/a.onnx", "models/b.onnx", "models/a.opt.onnx", "models/deep/c[1].onnx", ACCENTED, ".git"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)


def entries(text, file="onnxopt.toml", encoding="utf-8"):
    Path(file).write_bytes(text.encode(encoding))
    return {entry.name: entry for entry in config.load().entries}


def test_version_1_still_opens():
    [entry] = config.load(FORMAT_1).entries
    assert (entry.path, entry.golden) == (entry.root / "nets/encoder.onnx", entry.root / "expected/encoder.json")
    assert config.locate(entry.root, entry.settings["inputs"][0]) == FORMAT_1.parent / "feeds/short.npz"
    assert entry.settings == {
        "path": "nets/encoder.onnx", "name": "encoder", "target": "tensorrt", "passes": ("fold", "shuffles"),
        "skip": ("chunks",), "fix-shapes": True, "freeze-defaults": False, "inputs": ("feeds/short.npz",),
        "shape": {"input:0": (1, 3)}, "dim": {"batch": 2}, "rtol": 1e-3, "atol": 0,
        "tolerance": {"logits": {"rtol": 0.01, "atol": 0.5}},
        "budget": {"latency-ratio": 1.1, "nodes": 9, "shuffles": 2, "shuffled-bytes": 4096, "kernels": 5},
    }  # fmt: skip


def test_a_glob_skips_optimized_models_and_a_later_entry_refines_it():
    found = entries("""
        [[model]]
        path = "models/**/*.onnx"
        dim = { n = 1, m = 2 }
        [[model]]
        path = "./models/b.onnx"
        dim.n = 5
        [[model]]
        path = "models/b.onnx"
        name = "b again"
    """)
    assert {name: entry.settings.get("dim") for name, entry in found.items()} == {
        "b again": None,
        "models/a": {"n": 1, "m": 2},
        "models/b": {"n": 5, "m": 2},
        "models/deep/c[1]": {"n": 1, "m": 2},
    }


@pytest.mark.parametrize(
    "written",
    [
        f'"{ACCENTED}"',
        r"'mes modèles\tiny réseau.onnx'",
        r'"mes modèles\\tiny réseau.onnx"',
        r'".\mes modèles\tiny réseau.onnx"  # it\'s "quoted\"',
        r'"mes mod\u00E8les\*.onnx"',
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("", "utf-16"), ("", "cp1252")])
def test_files_as_people_save_them(written, newline, mark, encoding):
    found = entries(f"{mark}[[model]]{newline}path = {written}", encoding=encoding)
    assert found["mes modèles/tiny réseau"].path.samefile(ACCENTED)


def test_decomposed_accents_find_the_same_file_and_golden():
    [entry] = entries(unicodedata.normalize("NFD", f'[[model]]\npath = "{ACCENTED}"')).values()
    assert entry.path.samefile(ACCENTED) and entry.golden.name == "tiny réseau.json"


def test_pyproject_is_found_from_a_subfolder(monkeypatch, tmp_path):
    Path("pyproject.toml").write_text('[project]\nname = "x"\n[[tool.onnxopt.model]]\npath = "models/a.onnx"')
    Path("models/pyproject.toml").write_text('[project]\nname = "other"')
    monkeypatch.chdir("models/deep")
    assert [entry.golden for entry in config.load().entries] == [tmp_path / "goldens/models/a.json"]


def test_a_golden_stays_in_its_folder(tmp_path):
    found = entries('[[model]]\npath = "../x.onnx"\n[[model]]\npath = "models/a.onnx"\nname = "/../../up"')
    assert [entry.golden for entry in found.values()] == [tmp_path / "goldens/up.json", tmp_path / "goldens/x.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[models]]", "models: There is no setting named 'models'. Did you mean 'model'?"),
        ("[[model]]\ntraget = 'x'", "model[0].traget: There is no setting named 'traget'. Did you mean 'target'?"),
        ("[defaults]\nfix_shapes = true", "Did you mean 'fix-shapes'?"),
        (
            "[defaults]\ntolerance.y.rtoll = 1",
            "tolerance.y.rtoll: There is no setting named 'rtoll'.",
        ),
        ("[defaults.budget]\nlatency = 1", "Did you mean 'latency-ratio'?"),
        ("rtol = 1", "Move it to a [[model]] or to [defaults]"),
        ("[defaults]\nshape.x = 3", "defaults.shape.x is 3, but should be a list"),
        ("[defaults]\ntarget = ' '", "defaults.target is ' ', but should not be blank"),
        ("[defaults]\nbudget = 1", "defaults.budget is 1, but should be a table"),
        ("zzz = 1", "Choose from 'version', 'goldens', 'defaults', 'model'"),
        ("[defaults]\nrtol = nan", "defaults.rtol is nan, but should be a finite number"),
        ("[defaults]\ndim.n = true", "defaults.dim.n is True, but should be a valid integer"),
        ("[defaults]\nshape.x = [1, -1]", "defaults.shape.x[1] is -1"),
        ("[[model]]\nname = 'x'", "has no path"),
        ("[[model]]\npath = 'models/*.onnx'\nname = 'x'", "matches 2 files"),
        ("model = [{path = 'models/a.onnx', name = 'X'}, {path = 'models/b.onnx', name = 'x'}]", "both named"),
        ("version = 2\nnew-thing = 1", "version 2, and this onnxopt reads version 1. Upgrade"),
        ("\n\npath = ", "not valid TOML"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(InputError) as caught:
        entries(text)
    assert "onnxopt.toml" in str(caught.value) and message in str(caught.value)


def test_no_configuration_says_how_to_make_one():
    with pytest.raises(InputError, match="check --update MODEL"):
        config.load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_adding_a_model_keeps_every_byte_and_the_line_ends(encoding):
    text = "# à moi\r\n[[model]]   # first\r\n  path = 'models\\a.onnx'"
    entries(text, encoding=encoding)
    options = {"inputs": [Path("models/feed.npz").absolute()], "shape": {'in "0"': (1, 2)}, "fix-shapes": True}
    config.with_model(config.load(), Path(ACCENTED), options).document.save()
    added = f'path = "{ACCENTED}"\ninputs = ["models/feed.npz"]\nshape = {{"in \\"0\\"" = [1, 2]}}\n'
    added = f"\n\n[[model]]\n{added}fix-shapes = true\n".replace("\n", "\r\n")
    assert Path("onnxopt.toml").read_bytes() == (text + added).encode(encoding)
    reloaded = config.load()
    assert config.with_model(reloaded, Path(ACCENTED), options) is reloaded
    assert config.with_model(reloaded, Path("models/a.onnx"), {}) is reloaded


def test_adding_to_pyproject_uses_its_table():
    entries("[tool.onnxopt]\n[tool.ruff]\nline-length = 9\n", "pyproject.toml")
    config.with_model(config.load(), Path("models/deep/c[1].onnx"), {}).document.save()
    assert [entry.name for entry in config.load().entries] == ["models/deep/c[1]"]
    assert not Path("onnxopt.toml").exists()


def test_an_inline_list_is_not_spoilt():
    entries("model = [{path = 'models/a.onnx'}]")
    with pytest.raises(InputError, match="by hand"):
        config.with_model(config.load(), Path("models/b.onnx"), {})


def test_fuzzed_files_load_or_give_a_message():
    rng, lines, loaded = random.Random(3), FORMAT_1.read_bytes().split(b"\n"), 0
    values = [b"1", b"-1", b"[]", b"{}", b"[[1]]", b"[{}]", b'""', b'"\\u0000"', b"inf", b"true", b"2020-01-01"]
    values += [b'"["', b'"/"', b'"."', b"'" + b"x" * 5000 + b"'", b"9" * 5000, b"[" * 5000, b"{a={b=1}}", b'"\\']
    for _ in range(1500):
        mutant = list(lines)
        for at in rng.sample(range(len(lines) - 1), rng.randint(1, 2)):
            line, cut = mutant[at], rng.randrange(len(mutant[at]) + 1)
            revalued = line.partition(b"=")[0] + b"= " + rng.choice(values)
            flipped = line[:cut] + bytes([rng.randrange(256)]) + line[cut + 1 :]
            mutant[at] = rng.choice([revalued, revalued, flipped, line[:cut], rng.choice(lines), b""])
        Path("onnxopt.toml").write_bytes(b"\n".join(mutant))
        try:
            loaded += bool(config.load().entries)
        except InputError as error:
            assert "onnxopt.toml" in str(error)
    assert 100 < loaded < 1400


def test_the_manual_s_example_loads():
    manual = (Path(__file__).parents[3] / "docs" / "ci.md").read_text("utf-8")
    found = entries(manual.split("```toml")[1].split("```")[0])
    assert list(found) == ["encoder-fp16", "models/a", "models/b", "models/deep/c[1]", "models/encoder"]
    assert all(f"`{key}`" in manual for key in (flag.key for flag in FLAGS.values()) if key)


@pytest.mark.parametrize("name", ["a\tb", "a\nb", "a\\tb", "a\x1bb", "编码器", "Ã©", "¤§±×", "编ñ", "_лa/"])
def test_any_name_is_read_back_as_it_was_added(name):
    entries("version = 1")
    config.with_model(config.load(), Path("models/a.onnx"), {"dim": {name: 2}}).document.save()
    assert config.load().entries[0].settings["dim"] == {name: 2}
