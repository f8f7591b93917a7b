// A click on a heading sorts the rows of each group by that column, and the groups by their totals.
for (const heading of document.querySelectorAll(".sortable thead th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const isRising = heading.ariaSort === "descending";
    const key = (row) => row.cells[heading.cellIndex].dataset.key ?? row.cells[heading.cellIndex].textContent;
    const compare = (a, b) => key(a).localeCompare(key(b), "en", { numeric: true }) * (isRising ? 1 : -1);
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = isRising ? "ascending" : "descending";
    for (const group of table.tBodies) group.append(...[...group.rows].slice(1).sort(compare));
    table.append(...[...table.tBodies].sort((a, b) => compare(a.rows[0], b.rows[0])));
  });
}
