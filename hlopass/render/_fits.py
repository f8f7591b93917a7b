"""What `hlopass fit` prints, as sentences and rows."""

from __future__ import annotations

from hlopass.fitting import Fit
from hlopass.render._text import format_seconds, paragraphs, size_rows, table
from hlopass.support import format_bytes


def fit_text(fit: Fit) -> str:
    alternatives = (
        (change.options, "confirmed by the compiler" if change.is_compiled else "modelled, not compiled")
        for change in fit.alternatives
    )
    return paragraphs(
        table(verdict(fit), figures(fit).items()),
        table("the chip's peak", size_rows(fit.by_category)),
        table("on the host", size_rows(fit.host_by_category)),
        table("to run a script that trains it so", [[fit.command]] if fit.command else []),
        table("it would fit with one of these", alternatives),
        table("notes", zip(fit.notes)),
    )


def verdict(fit: Fit) -> str:
    if not fit.fits:
        return f"{fit.model} does not fit on {fit.target}, even with a batch of {_size(fit, 1)}"
    return f"{fit.model} trains on {fit.target}, with a batch of up to {_size(fit, fit.batch)}"


def figures(fit: Fit) -> dict[str, str]:
    """Return the model, its recipe, and what a step of it takes."""
    trained = (
        f"LoRA of rank {fit.lora}, {_count(fit.trained_parameters)} parameters" if fit.lora else "all weights"
    )
    peak = f"{format_bytes(fit.peak_bytes)} of {format_bytes(fit.capacity_bytes)}"
    found = {
        "model": f"{fit.architecture}, {_count(fit.parameters)} parameters",
        "trains": f"{trained}, in {fit.dtype}, with {fit.optimizer} and clipping",
        "each chip": peak if fit.is_compiled else f"{peak} for the state alone, too much even with the host",
    }
    if fit.host_bytes:
        found["its host"] = f"{format_bytes(fit.host_bytes)} of {format_bytes(fit.host_capacity_bytes)}"
    if fit.schedule:
        found["schedule"] = fit.schedule
    if fit.fits and fit.step_seconds:
        rate, unit = fit.batch * (fit.length or 1) / fit.step_seconds, fit.unit if fit.length else "examples"
        found["modelled speed"] = f"{format_seconds(fit.step_seconds)} a step, {rate:,.0f} {unit} a second"
    if fit.fits and fit.too_large_batch:
        found["too large"] = f"a batch of {fit.too_large_batch:,}"
    return found


def _size(fit: Fit, batch: int) -> str:
    return f"{batch:,} x {fit.length:,} {fit.unit}" if fit.length else f"{batch:,}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.2f} billion" if parameters >= 1e9 else f"{parameters / 1e6:.3g} million"
