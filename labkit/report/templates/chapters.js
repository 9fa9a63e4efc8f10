// Each line of the table of sweeps opens its chapter.
const chapters = document.querySelectorAll("section.measured");

for (const [number, row] of document.querySelectorAll("#sweeps tbody tr").entries()) {
  const chapter = chapters[number];
  const link = Object.assign(document.createElement("a"), { href: `#${chapter.id}` });
  link.append(...row.cells[0].childNodes);
  link.addEventListener("click", () => (chapter.querySelector("details").open = true));
  row.cells[0].append(link);
}
