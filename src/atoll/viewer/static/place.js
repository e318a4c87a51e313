// Keeps the user's place. A view gets all of this by keeping its state in the address and drawing into a `pane`:
// - each tab of each run opens as it was left;
// - Back, Forward and a reload restore the scrolling and the open sections, and show the chosen row;
// - a pane that is drawn again with the same subject stays as it is, and one with a new subject shows its top.

const MOST_PLACES = 100; // remembered, of each kind
const ROOM_ABOVE = 44; // pixels, for buttons that stick to the top of the window
const SCROLLERS = "[data-pane], .scroll";
const FOCUSABLE = "a, button, input, select, summary, [tabindex]";
const PLACES_KEY = `atoll ${location.pathname}`;

// `tabs` has the last address of each tab of each run, and `layouts` has how each address was left.
const places = { tabs: new Map(), layouts: new Map() };
let address = null,
  visits = 0,
  arrival = null; // while the address that was last gone to is still being drawn

function remember(kind, key, value) {
  places[kind].delete(key);
  places[kind].set(key, value);
  if (places[kind].size > MOST_PLACES) places[kind].delete(places[kind].keys().next().value);
}

const tabLink = (run, tab) => places.tabs.get(link({ run, tab })) ?? link({ run, tab });

// Yields each section that can be seen, with a name that it will also have when it is drawn again.
function* sections(root) {
  const seen = new Map();
  for (const section of root.getElementsByTagName("details")) {
    if (section.parentNode.closest("details:not([open])")) continue;
    const label = section.firstChild.textContent;
    seen.set(label, (seen.get(label) ?? 0) + 1);
    yield [`${seen.get(label)} ${label}`, section];
  }
}

const scrollers = (root) => [root, ...root.querySelectorAll(SCROLLERS)];

function layoutOf(root) {
  return {
    open: Object.fromEntries([...sections(root)].map(([name, section]) => [name, section.open])),
    scrolled: scrollers(root).map((node) => [node.scrollLeft, node.scrollTop]),
  };
}

function restoreLayout(root, { open, scrolled }) {
  for (const [name, section] of sections(root))
    if (name in open && section.open !== open[name]) {
      section.open = open[name];
      section.dispatchEvent(new Event("toggle")); // now, so that the sections inside it exist
    }
  scrollers(root).forEach((node, n) => scrolled[n] && node.scrollTo(...scrolled[n]));
}

// Scrolls a list, and not the page, until this row of it is in view.
function showRow(row) {
  const list = row.closest("[data-pane]");
  if (!list) return;
  const outer = list.getBoundingClientRect(),
    inner = row.getBoundingClientRect();
  const offset = (start, end) => (inner[start] < outer[start] - 1 || inner[end] > outer[end] + 1 ? inner[start] - outer[start] : 0);
  list.scrollBy(offset("left", "right"), offset("top", "bottom"));
}

function showTop(node) {
  node.scrollTo(0, 0);
  const { top } = node.getBoundingClientRect();
  // On a narrow screen, what was chosen may be far below. The page does not move away from a form that is in use.
  const isFarBelow = arrival?.mayScrollDown && top > innerHeight * 0.6;
  if (top < 0 || isFarBelow) scrollBy(0, top - ROOM_ABOVE);
  if (arrival) arrival.mayScrollDown = false;
}

// Replaces a pane's content. Its subject is new if the user asked for something else, and the same otherwise.
function redraw(node, content, isNewSubject) {
  if (isNewSubject) {
    fill(node, content);
    if (!arrival?.layout) showTop(node);
  } else {
    const layout = layoutOf(node),
      focused = [...node.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
    fill(node, content);
    restoreLayout(node, layout);
    node.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
  }
  requestAnimationFrame(settle); // by then, the view has marked its chosen row
}

function settle() {
  if (!arrival) return;
  if (arrival.layout) restoreLayout(document.documentElement, arrival.layout);
  document.querySelectorAll('[aria-current="true"]').forEach(showRow);
}

function leave() {
  // A page that is half drawn says nothing of where the user was.
  if (address && !arrival?.layout) remember("layouts", address, layoutOf(document.documentElement));
}

function arriveAt(now) {
  const tab = link({ run: now.run, tab: now.tab }),
    isOtherTab = places.tabs.get(tab) !== address;
  leave();
  address = link(now);
  remember("tabs", tab, address);
  const isReturn = isOtherTab || history.state?.visited;
  history.replaceState({ visited: true }, "");
  arrival = {
    layout: isReturn && places.layouts.get(address),
    mayScrollDown: !isOtherTab && !document.activeElement?.matches("input, select"),
  };
  if (isOtherTab) scrollTo(0, 0);
}

// Calls `draw`, which shows the place `now`. If that is another place than before, it is then scrolled as it should be.
async function visit(now, draw) {
  if (link(now) !== address) arriveAt(now);
  const mine = ++visits;
  await draw();
  if (mine !== visits) return; // a later drawing has taken over
  settle();
  arrival = null;
}

history.scrollRestoration = "manual";
for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, () => (arrival = null), true);

// A browser may refuse storage. Places then last until the page is reloaded.
try {
  for (const [kind, entries] of JSON.parse(sessionStorage.getItem(PLACES_KEY)) ?? []) places[kind] = new Map(entries);
  addEventListener("pagehide", () => {
    leave();
    sessionStorage.setItem(PLACES_KEY, JSON.stringify(Object.entries(places).map(([kind, map]) => [kind, [...map]])));
  });
} catch {}
