// Put an excerpt under each hit, from the PASSAGES that book/search.py has written.
const BEFORE = 80; // characters before the match
const LENGTH = 240;

// Best first: the query's words in a row, and then any of them. A word matches by its stem.
function patternsFor(query) {
  const stemmer = new Stemmer();
  const words = query.toLowerCase().match(/\w+/g) ?? [];
  const stem = (word) => (word.startsWith(stemmer.stemWord(word)) ? stemmer.stemWord(word) : word);
  const pattern = (word) => `(?<![a-z])${stem(word)}[a-z]*`;
  const telling = words.filter((word) => word.length > 2);
  return [words.map(pattern).join("\\W+"), telling.map(pattern).join("|")]
    .filter((source) => source)
    .map((source) => new RegExp(source, "i"));
}

function excerptFor(address, patterns) {
  const [page, anchor] = address.split("#");
  const text = PASSAGES[page]
    .filter((passage) => !anchor || passage.anchors.includes(anchor))
    .map((passage) => passage.text)
    .join(" ");
  const match = patterns.map((pattern) => pattern.exec(text)).find((found) => found);
  const [at, words] = match ? [match.index, match[0]] : [0, ""];
  // Begin and end between two words.
  const start = at > BEFORE ? text.lastIndexOf(" ", at - BEFORE) + 1 : 0;
  const end = text.indexOf(" ", Math.max(start + LENGTH, at + words.length));

  const excerpt = Object.assign(document.createElement("p"), { className: "context" });
  excerpt.append(
    (start ? "… " : "") + text.slice(start, at),
    Object.assign(document.createElement("strong"), { textContent: words }),
    end < 0 ? text.slice(at + words.length) : `${text.slice(at + words.length, end)} …`,
  );
  return excerpt;
}

// Sphinx adds the hits one by one.
document.addEventListener("DOMContentLoaded", () => {
  const results = document.getElementById("search-results");
  const patterns = patternsFor(new URLSearchParams(location.search).get("q") ?? "");
  const addExcerpts = () => {
    for (const link of results.querySelectorAll("li:not(:has(.context)) > a")) {
      link.parentElement.append(excerptFor(link.getAttribute("href"), patterns));
    }
  };
  new MutationObserver(addExcerpts).observe(results, { childList: true, subtree: true });
});
