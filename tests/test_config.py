"""The settings: how they are read, and the object that holds them."""

import dataclasses
import enum
import logging
import re
import sys
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cgx_py
from cgx_py import _C, _config
from cgx_py._cli.main import main
from tests.support.ranks import ROOT

BITS = "CGX_COMPRESSION_QUANTIZATION_BITS"
CODEC = "CGX_COMPRESSION_CODEC"
BUCKET = "CGX_COMPRESSION_BUCKET_SIZE"
STOCHASTIC = "CGX_COMPRESSION_STOCHASTIC"


@pytest.fixture
def read(monkeypatch):
    def read(env=None, use=_C.Use.hook, **arguments):
        with monkeypatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            return _config.read(use, arguments)

    return read


def is_of_type(value, hint):
    if typing.get_origin(hint) is typing.Literal:
        return value in typing.get_args(hint)
    options = typing.get_args(hint)
    return any(is_of_type(value, each) for each in options) if options else type(value) is hint


def test_there_is_one_field_for_each_declaration():
    fields = [field.name for field in dataclasses.fields(_config.Settings)]
    assert fields == [*_config.DECLARATIONS, "native"]
    assert len(_config.DECLARATIONS) == len(_C.declarations)


@pytest.mark.parametrize("name", _config.DECLARATIONS)
def test_every_allowed_value_has_its_fields_type(name, monkeypatch):
    setting, hint = _config.DECLARATIONS[name], typing.get_type_hints(_config.Settings)[name]
    texts = {
        _C.Kind.bits: ["2", "32", *re.findall("auto", setting.allowed)],
        _C.Kind.integer: ["8"],
        _C.Kind.flag: ["0", "1"],
        _C.Kind.fraction: ["0.25"],
        _C.Kind.choice: re.split(", | or ", setting.allowed),
        _C.Kind.text: ["1"],
    }[setting.kind]
    for text in ["", *texts]:
        monkeypatch.setenv(setting.variable, text)
        value = getattr(_config.parse(_C.Use.hook, {}), name)
        assert is_of_type(value, hint), f"{text!r} gave {value!r}"
        shown = value.name if isinstance(value, enum.Enum | _C.Codec) else value
        assert not text or str(int(shown) if isinstance(shown, bool) else shown) == text


def test_settings_are_frozen_and_follow_the_environment(read):
    settings = read()
    for field in dataclasses.fields(settings):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(settings, field.name, None)
    assert (settings.with_bits(2).bits, read({BITS: "3"}).bits, settings.bits) == (2, 3, 4)
    assert read(bits=4).is_argument("bits") and not read({BITS: "4"}).is_argument("bits")


def test_defaults(read):
    def default(use):
        coding = read(use=use).coding(1000)
        return coding.codec.name, coding.bits

    assert default(_C.Use.hook) == ("hadamard", 4)
    assert default(_C.Use.call) == ("hadamard", 4)
    assert default(_C.Use.backend) == ("exact", 32)
    assert read(codec="maxmin").coding(1000).bucket_size == 512


@pytest.mark.parametrize(
    ("variable", "typed", "value"),
    [
        *(
            (BITS, typed, "2")
            for typed in ["2", " 2 ", "2\r", '"2"', "' 2'\r\n", "+2", "02", "2.0"]
        ),
        *((BITS, typed, "2") for typed in ["\ufeff2", "2\u00a0", "\t2"]),
        *((BITS, typed, "4") for typed in ["", " ", '""', "\r"]),
        *((STOCHASTIC, typed, "1") for typed in ["1", "true", "True", "On", "YES", "y"]),
        *((STOCHASTIC, typed, "0") for typed in ["0", "false", "FALSE", "off", "No\r"]),
        (CODEC, " MaxMin", "maxmin"),
        ("CGX_LOG_LEVEL", "warn", "WARNING"),
        ("CGX_SEED", str(2**64 - 1), str(2**64 - 1)),
        ("CGX_COMPRESSION_ERROR_FEEDBACK", "off", "0"),
        ("CGX_INNER_REDUCTION_TYPE", "sra", "SRA"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_forms_that_people_type(read, variable, typed, value):
    assert read({variable: typed}).native[variable].text == value


@pytest.mark.parametrize(
    ("variable", "typed", "message"),
    [
        *((BITS, typed, "expected 1 to 8, 32 for") for typed in ["four", "0", "9", "16", "-4"]),
        *((BITS, typed, "expected 1 to 8, 32 for") for typed in ["4.5", "4 bits", "4,0", '"4']),
        (BUCKET, "1.024", "expected 8 to 8192"),
        (BUCKET, "8193", "expected 8 to 8192"),
        (CODEC, "qsgd", "expected hadamard or maxmin"),
        (STOCHASTIC, "2", "expected 1, true, yes or on; 0, false"),
        ("CGX_SEED", str(2**64), "expected 0 to 18446744073709551615"),
        ("CGX_FUSION_BUFFER_SIZE_MB", "0", "expected 1 to"),
        ("CGX_LOG_LEVEL", "loud", "expected DEBUG, INFO, WARNING, ERROR or CRITICAL"),
        *(
            ("CGX_COMPRESSION_MAX_ERROR", typed, "expected a number between 0 and 1")
            for typed in ["10%", "0,1", "0", "1", "nan", "-0.1"]
        ),
        ("CGX_CROSS_REDUCTION_TYPE", "tree", "expected SRA, Ring or TwoLevel"),
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(read, variable, typed, message):
    with pytest.raises(ValueError, match=re.escape(f'{variable}="{typed}": {message}')):
        read({variable: typed})


def test_arguments_beat_the_environment(read):
    assert read({BITS: "2"}, bits=8).coding(100).bits == 8
    assert read({BITS: "2"}, bits=None).coding(100).bits == 2
    assert not read({STOCHASTIC: "1"}, codec="maxmin", stochastic=False).coding(100).stochastic
    with pytest.raises(ValueError, match='bits="True"'):
        read(bits=True)


def test_options_of_maxmin_select_it(read):
    for settings in (
        read({BUCKET: "128"}),
        read(bucket_size=512),
        read(stochastic=True),
        read({CODEC: "hadamard"}, bucket_size=64),
    ):
        assert settings.codec == _C.Codec.maxmin
    for settings in (
        read(stochastic=False),
        read(codec="hadamard", bucket_size=128),
        read({BUCKET: "64", STOCHASTIC: "1"}, codec="hadamard"),
    ):
        coding = settings.coding(100)
        assert (coding.codec.name, coding.bucket_size, coding.stochastic) == (
            "hadamard",
            128,
            False,
        )
    with pytest.raises(ValueError, match="bucket_size=64 is for the maxmin codec, but codec=hadam"):
        read(codec="hadamard", bucket_size=64)
    with pytest.raises(ValueError, match=f"{STOCHASTIC}=1 is for the maxmin codec"):
        read({CODEC: "hadamard", STOCHASTIC: "yes"})


def test_the_minimal_size_is_never_under_16(read):
    settings = read({"CGX_COMPRESSION_MINIMAL_SIZE": "0"})
    assert [settings.coding(length).bits for length in (15, 16)] == [32, 4]


def test_hadamard_is_recommended_once(caplog):
    _config._recommend_hadamard.cache_clear()
    cgx_py.CGXState(compression_params={"bucket_size": 512, "codec": "maxmin"})
    assert not caplog.records
    for _ in range(2):
        cgx_py.CGXState(compression_params={"bucket_size": 512})
    assert caplog.text.count("more accurate") == 1


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("CGX_COMPRESSION_QUANTISATION_BITS", BITS),
        ("CGX_BITS", BITS),
        ("CGX_BUCKET_SIZE", BUCKET),
        ("cgx_seed", "CGX_SEED"),
        ("CGX_LOGLEVEL ", "CGX_LOG_LEVEL"),
    ],
)
def test_an_unknown_variable_suggests_the_nearest(read, typed, meant):
    with pytest.warns(UserWarning, match=f"'{typed}' is not a cgx_py setting.* {meant}\\?"):
        read({typed: "1"})


def test_the_log_level_is_set_only_when_asked(read):
    logger = logging.getLogger("cgx_py")
    try:
        read({"CGX_LOG_LEVEL": "debug"})
        read()
        assert logger.level == logging.DEBUG
    finally:
        logger.setLevel(logging.NOTSET)


blanks = st.text(" \t\r\n", max_size=3)


@given(st.integers(0, 2**64 - 1), blanks, blanks, blanks, st.sampled_from(["", "'", '"']))
def test_wrapping_never_changes_a_number(number, before, inside, after, quote):
    typed = f"{before}{quote}{inside}{number}{quote}{after}"
    assert _config.parse(_C.Use.hook, {"seed": typed}).seed == number


@given(
    st.sampled_from(["bits", "bucket_size", "seed", "max_error"]),
    st.text() | st.text("0123456789+-.,e'\" "),
)
def test_any_text_is_read_as_python_would_or_refused(key, typed):
    variable = next(setting.variable for setting in _C.declarations if setting.key == key)
    try:
        value = _config.parse(_C.Use.hook, {key: typed}).native[variable]
    except ValueError as error:
        assert str(error).startswith(f'{key}="')
        return
    bare = typed.strip(" \t\r\n'\"\u00a0\ufeff")
    if value.text == "auto":
        assert bare.lower() == "auto"
        return
    assert float(value.text) == float(bare) if bare else value.source == _C.Source.default


def test_info_shows_the_build_and_the_settings(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cgx_py", "info"])
    monkeypatch.setenv(BUCKET, "'64'")
    main()
    out = capsys.readouterr().out
    assert re.search(rf"CPU kernels +{_C.supported_isas()[0]}", out)
    assert re.search(
        rf"{BITS} +4 +4 +32\n.*\n.*\n{CODEC} +maxmin +maxmin +maxmin\n{BUCKET} +64\*", out
    )
    monkeypatch.setenv(BITS, "four")
    with pytest.raises(SystemExit, match=f'^error: {BITS}="four"'):
        main()


def settings_table():
    lines = ["| Variable | Key | Values | Default | Meaning |", "|---|---|---|---|---|"]
    for setting in _C.declarations:
        hook, call, backend = map(setting.default, (_C.Use.hook, _C.Use.call, _C.Use.backend))
        default = (
            f"hook {hook}, `all_reduce` {call}, backend {backend}" if hook != backend else hook
        )
        default = default or "unset"
        key = setting.key and f"`{setting.key}`"
        lines.append(
            f"| `{setting.variable}` | {key} | {setting.allowed} | {default} | {setting.help} |"
        )
    return "\n".join(lines)


def test_the_docs_come_from_the_declarations():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert settings_table() in page, f"paste this into docs/settings.md:\n{settings_table()}"
    assert set(re.findall(r"CGX_\w+", page)) == {setting.variable for setting in _C.declarations}
