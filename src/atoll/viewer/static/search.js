// Finds text as viewer/text_search.py does, and shows where it was found: in a list, and in the open transcript.

const SEARCHED = {
  all: ["reply", "call", "observation"],
  policy: ["reply", "call"],
  calls: ["call"],
  observations: ["observation"],
};
// Where a transcript shows each kind of passage. A reply's tokens include its tool calls.
const SHOWN_IN = {
  reply: ".block:is([data-kind=model], [data-kind=summary]) > pre",
  call: ".block:is([data-kind=model], [data-kind=summary]) .call :is(b, pre)",
  observation: ".block[data-kind=tool] pre",
};
const MOST_MARKS = 1000; // in one transcript
const SHOWN_BEFORE = 24,
  SHOWN_AFTER = 120;

const foldCase = (value) => value.toLowerCase().toUpperCase().replaceAll("\u0307", "");

function searchOf({ text: typed, within, words: wholeWords }) {
  const wanted = foldCase((typed ?? "").normalize("NFC")).replaceAll("\0", "");
  return wanted ? { wanted, kinds: SEARCHED[within] ?? SEARCHED.all, wholeWords } : null;
}

// Yields the start and the end of each match in `source`.
function* occurrences({ wanted, wholeWords }, source) {
  const folded = foldCase(source),
    insideAWord = /(?<=[\p{L}\p{N}\p{M}_])[\p{L}\p{N}\p{M}_]/uy;
  const splitsAWord = (position) => ((insideAWord.lastIndex = position), insideAWord.test(folded));
  // Folding may change a text's length, so the two texts are walked together.
  let index = 0,
    foldedIndex = 0;
  const character = () => String.fromCodePoint(source.codePointAt(index));
  const walkTo = (position) => {
    while (foldedIndex + foldCase(character()).length <= position) {
      foldedIndex += foldCase(character()).length;
      index += character().length;
    }
    return index;
  };
  for (let found = folded.indexOf(wanted); found >= 0; ) {
    const end = found + wanted.length,
      counts = !wholeWords || !(splitsAWord(found) || splitsAWord(end));
    if (counts) yield [walkTo(found), walkTo(end - 1) + character().length];
    found = folded.indexOf(wanted, counts ? end : found + 1);
  }
}

function firstMatch(search, passages) {
  const found = passages.flatMap(([kind, turn, child, source]) => {
    const [span] = search.kinds.includes(kind) ? occurrences(search, source) : [];
    return span ? [{ kind, turn, child, source, span }] : [];
  });
  if (!found.length) return null;
  const { source, span, ...where } = found[0],
    [start, end] = span;
  return {
    ...where,
    others: found.length - 1,
    before: source.slice(Math.max(0, start - SHOWN_BEFORE), start),
    found: source.slice(start, end),
    after: source.slice(end, end + SHOWN_AFTER),
  };
}

function matchLine({ kind, turn, child, others, before, found, after }) {
  const what = { reply: "Reply in", call: "Tool call in", observation: "Observation after" }[kind];
  const where = `${what} turn ${turn + 1}${child ? " of a sub-task" : ""}${others ? `, and ${others} more` : ""}`;
  return h("span.line.match", h("small", where), h("code", text(before), h("mark", text(found)), text(after)));
}

// Returns the ranges of an element's text that match. One range may cover several tokens.
function rangesIn(element, search) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  let node = walker.nextNode(),
    passed = 0;
  const point = (position) => {
    while (position > passed + node.length) [passed, node] = [passed + node.length, walker.nextNode()];
    return [node, position - passed];
  };
  const ranges = [];
  for (const [start, end] of occurrences(search, element.textContent)) {
    const range = new Range();
    range.setStart(...point(start));
    range.setEnd(...point(end));
    if (ranges.push(range) === MOST_MARKS) break;
  }
  return ranges;
}

// Marks the matches in `reader` whenever its content changes. Returns a button that goes from each to the next.
function matchFinder(reader) {
  let search = null,
    ranges = [],
    current = -1;
  const paint = (name, chosen) => CSS.highlights?.set(name, new Highlight(...chosen));
  function mark() {
    const elements = search ? reader.querySelectorAll(search.kinds.map((kind) => SHOWN_IN[kind]).join()) : [];
    ranges = [...elements].flatMap((element) => rangesIn(element, search)).slice(0, MOST_MARKS);
    paint("found", ranges);
  }
  function next() {
    // A sub-task's text exists only once its section has been opened.
    for (let closed; (closed = reader.querySelector(".child > details:not([open])")); ) {
      closed.open = true;
      closed.dispatchEvent(new Event("toggle"));
    }
    mark();
    if (!ranges.length) return fill(button, "The match is in a part that is not shown here");
    current = (current + 1) % ranges.length;
    const element = ranges[current].endContainer.parentElement,
      box = element.closest("pre");
    for (let section = element; (section = section.parentElement.closest("details")); ) section.open = true;
    box?.scrollBy(0, ranges[current].getBoundingClientRect().top - box.getBoundingClientRect().top - 40);
    scrollBy(0, ranges[current].getBoundingClientRect().top - innerHeight / 2);
    paint("current", [ranges[current]]);
    fill(button, `Match ${current + 1} of ${ranges.length}. Go to the next`);
  }
  const button = h("button.action", { click: next, hidden: "" });
  new MutationObserver(mark).observe(reader, { childList: true, subtree: true });
  button.search = (query) => {
    [search, current] = [searchOf(query), -1];
    fill(button, "Go to the first match").hidden = !search;
    paint("current", []);
    mark();
  };
  return button;
}
