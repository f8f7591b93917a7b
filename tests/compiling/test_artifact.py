import hashlib
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hlopass
from support import DATA, unary


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("hlox") / "sine.hlox"
    hlopass.compile(hlopass.parse(unary())).save(path)
    return path


def with_manifest(source, destination, **changes):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()[:-1]}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes).encode()
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in members.items())
    with zipfile.ZipFile(destination, "w") as archive:
        for name, data in {**members, "SHA256SUMS": sums}.items():
            archive.writestr(name, data)
    return destination


def test_round_trip(saved):
    assert zipfile.ZipFile(saved).namelist() == [
        "manifest.json",
        "module.mlirbc",
        "executable.bin",
        "SHA256SUMS",
    ]
    loaded = hlopass.load_executable(saved)
    assert hlopass.canonical_hash(loaded.module) == loaded.report.hash
    np.testing.assert_allclose(loaded(np.ones(8, np.float32))[0], np.sin(1), 1e-6)


def test_a_stored_file_of_format_1_opens():
    loaded = hlopass.load_executable(DATA / "format-1.hlox", "cpu", recompile=True)
    np.testing.assert_allclose(loaded(np.ones(8, np.float32))[0], np.sin(1), 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compiler": {"jaxlib": "0.1"}}, "compiled by jaxlib 0.1, and .* is installed"),
        ({"environment": "other"}, "a CPU with other instructions"),
        ({"target": "v5e:2x4"}, "compiled for v5e:2x4, not cpu"),
    ],
)
def test_a_stale_file_is_refused_or_recompiled(saved, tmp_path, changes, message):
    stale = with_manifest(saved, tmp_path / "stale.hlox", **changes)
    with pytest.raises(hlopass.HlopassError, match=message):
        hlopass.load_executable(stale, "cpu")
    assert hlopass.load_executable(stale, "cpu", recompile=True)(np.zeros(8, np.float32))[0].sum() == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "has format 3, and this hlopass reads up to 2"),
        ({"format": 2, "device_order": [1]}, "does not name each device once"),
        ({"memory": []}, "a list stands where a Memory belongs"),
        ({"num_devices": "8"}, "not a whole .hlox"),
    ],
)
def test_a_bad_manifest_is_refused(saved, tmp_path, changes, message):
    with pytest.raises(hlopass.HlopassError, match=message):
        hlopass.load_executable(with_manifest(saved, tmp_path / "bad.hlox", **changes))


@settings(max_examples=300)
@given(at=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255), from_end=st.booleans())
def test_damage_is_refused_or_harmless(saved, at, flip, from_end):
    data, damaged = bytearray(saved.read_bytes()), saved.with_name("damaged.hlox")
    index = -1 - int(at * 300) if from_end else int(at * len(data))  # The zip's directory is at the end.
    data[index] ^= flip
    damaged.write_bytes(data if flip else data[:index])
    try:
        loaded = hlopass.load_executable(damaged)
    except hlopass.HlopassError as error:
        assert error.location.file == str(damaged)
    else:
        assert loaded._artifact == hlopass.load_executable(saved)._artifact
