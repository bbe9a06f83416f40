// A figure is small on a phone, and a phone would shrink the bare file to the same size.
// So a tap shows it at its own size, in a dialog that scrolls.
function enlargeOnTap(image) {
  const link = Object.assign(document.createElement("a"), { href: image.src });
  image.replaceWith(link);
  link.append(image);
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // the reader wants a new tab
    event.preventDefault();
    const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged" });
    const close = Object.assign(document.createElement("button"), { textContent: "Close" });
    dialog.append(close, Object.assign(new Image(), { src: image.src, alt: image.alt }));
    dialog.addEventListener("click", () => dialog.close());
    dialog.addEventListener("close", () => dialog.remove());
    document.body.append(dialog);
    dialog.showModal();
  });
}

// One long name would make its column wide. So it may break after a dot, a slash or an underscore.
function letWrap(code) {
  const texts = document.createTreeWalker(code, NodeFilter.SHOW_TEXT);
  const found = [];
  while (texts.nextNode()) found.push(texts.currentNode);
  for (const text of found) {
    const pieces = text.data.split(/(?<=\w\w[._/(])(?=[a-z])/i);
    text.replaceWith(...pieces.flatMap((piece) => [document.createElement("wbr"), piece]).slice(1));
  }
}

// Where book.css stacks a table, each cell shows its column's heading beside it.
function labelCells(table) {
  const [headings, ...rows] = table.rows;
  headings.classList.add("headings");
  for (const cell of rows.flatMap((row) => [...row.cells])) {
    const heading = headings.cells[cell.cellIndex].textContent.trim();
    if (heading && cell.textContent.trim()) cell.dataset.heading = heading;
  }
}

function stackIfTooWide(table) {
  table.classList.remove("stacked");
  const frame = table.parentElement;
  table.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth);
}

function fitTables() {
  const tables = document.querySelectorAll("article table:has(th)");
  document.querySelectorAll("article table code").forEach(letWrap);
  tables.forEach(labelCells);
  const fit = () => tables.forEach(stackIfTooWide);
  let width = window.innerWidth;
  window.addEventListener("resize", () => {
    if (width !== window.innerWidth) fit(); // a phone changes its height whenever it scrolls
    width = window.innerWidth;
  });
  document.addEventListener("toggle", fit, true); // a folded answer may hold a table
  fit();
}

// book/sliders.py lists a picture for each setting, with the last slider moving fastest.
function connectSliders(figure) {
  const pictures = JSON.parse(figure.querySelector("script").textContent);
  const show = () => {
    let index = 0;
    for (const slider of figure.querySelectorAll("input")) {
      const values = slider.dataset.values.split(" ");
      slider.nextElementSibling.value = slider.ariaValueText = values[slider.value];
      index = index * values.length + Number(slider.value);
    }
    figure.querySelector("[aria-live]").innerHTML = pictures[index];
  };
  figure.addEventListener("input", show);
  window.addEventListener("pageshow", show); // after Back, the browser has put the thumbs back
  show();
}

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("article img:not(a img)").forEach(enlargeOnTap);
  document.querySelectorAll(".sliders").forEach(connectSliders);
  fitTables();
});
