"""Converts a module, and checks what must hold after any conversion."""

import difflib

import numpy as np

import hlopass

OTHER_STYLE = {"shardy": "mhlo.sharding", "gspmd": "sdy."}


def converted(module, style, **settings):
    """The result is in one style, and a second run leaves it as it is."""
    result = hlopass.run(module, "normalize-shardings", sharding=style, **settings)
    text = result.text()
    assert OTHER_STYLE[style] not in text
    assert "xla.sdy" not in text
    again = hlopass.run(hlopass.parse(text), "normalize-shardings", sharding=style).text()
    assert again == text, "\n".join(difflib.unified_diff(text.splitlines(), again.splitlines(), lineterm=""))
    return result


def assert_computes(module, inputs, expected):
    results = hlopass.compile(module, cache=False)(*inputs)  # The cache would answer for an equal module.
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)


def assert_converts(module, inputs, expected, **settings):
    """To Shardy, and on to GSPMD, with the right numbers in each."""
    shardy = converted(module, "shardy", **settings)
    gspmd = converted(shardy, "gspmd")
    for each in (shardy, gspmd):
        assert_computes(each, inputs, expected)
    return shardy, gspmd
