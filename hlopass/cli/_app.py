"""The `hlopass` group, and how failures become exit statuses."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

import hlopass
from hlopass.cli import (
    _cache,
    _check,
    _compile,
    _dedupe,
    _diff,
    _estimate,
    _exec,
    _hash,
    _inspect,
    _passes,
    _plan,
    _run,
)
from hlopass.cli._failures import failure_of
from hlopass.cli._supervisor import INTERRUPTED

# The output is incomplete, which is an error, but one that `| head` asks for and that needs no message.
_READER_HAS_GONE = 2


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Catch these ahead of click, which would exit with 1, as if the answer were no."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            return _READER_HAS_GONE
        except KeyboardInterrupt:
            return INTERRUPTED


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(hlopass.__version__)
def app() -> None:
    """Compiler passes for StableHLO: bridge torch_xla and JAX, hash, and compile for TPU.

    The exit status is 0 for success, 1 where the answer is no, and 2 for an error.
    """


for _module in (
    _run,
    _estimate,
    _plan,
    _compile,
    _exec,
    _check,
    _hash,
    _dedupe,
    _diff,
    _inspect,
    _passes,
    _cache,
):
    app.add_command(_module.command)


def exit_status_of(arguments: Sequence[str]) -> int:
    logger, handler = logging.getLogger("hlopass"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    try:
        status = _invoke(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        return _READER_HAS_GONE
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except Exception as error:
        message, status = failure_of(error)
        print(message, file=sys.stderr)
        with suppress(OSError):
            sys.stdout.flush()
    finally:
        logger.removeHandler(handler)
    return status


def _invoke(arguments: Sequence[str]) -> int:
    try:
        return int(app.main(list(arguments), "hlopass", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return 2
    except SystemExit as exit:  # Shell completion ends so.
        return 2 if exit.code else 0
