// Sorts, filters and paginates each table of rows. Only the visible rows are in the DOM, so long tables stay responsive.
for (const container of document.querySelectorAll(".opstudy .sortable:not([data-ready])")) {
  container.dataset.ready = "yes";
  const body = container.querySelector("tbody"), filter = container.querySelector("input"), moreButton = container.querySelector(".more");
  const rows = [...body.rows].map(row => {
    const cells = [...row.cells].map(cell => cell.textContent.trim());
    return { row, cells, text: cells.join(" ").toLowerCase() };
  });
  const pageSize = Number(container.dataset.pageSize);
  let limit = pageSize;
  const renderRows = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    const matching = rows.filter(({ text }) => words.every(word => text.includes(word)));
    const visible = matching.slice(0, limit).map(({ row }) => Object.assign(row, { hidden: false }));
    body.replaceChildren(...visible);
    container.querySelector("output").value = `${visible.length} of ${matching.length} rows`;
    moreButton.hidden = visible.length === matching.length;
  };
  filter.addEventListener("input", () => { limit = pageSize; renderRows(); });
  moreButton.addEventListener("click", () => { limit *= 10; renderRows(); });
  const headings = [...container.querySelectorAll("th")];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    headings.forEach(other => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const parseNumber = text => parseFloat(text.replaceAll(",", ""));
    const collator = new Intl.Collator("en", { numeric: true });
    const compareCells = heading.classList.contains("n") ? (a, b) => parseNumber(a) - parseNumber(b) : collator.compare;
    // Empty cells go last in either direction.
    rows.sort(({ cells: { [column]: a } }, { cells: { [column]: b } }) => a && b ? sign * compareCells(a, b) : !a - !b);
    renderRows();
  }));
  renderRows();
}
