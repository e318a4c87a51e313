// Returns what is hard to read on the page: text below WCAG AA's contrast, and anything too wide for the window.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  // Paints [colour, opacity] pairs over each other, and returns the relative luminance of the result.
  const luminance = (layers) => {
    for (const [colour, opacity] of [["white", 1], ...layers]) {
      Object.assign(canvas, { fillStyle: colour, globalAlpha: opacity });
      canvas.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const ancestry = (node) => (node ? [...ancestry(node.parentElement), node] : []);
  const name = (node) => `${node.localName}.${node.getAttribute("class") ?? ""} "${node.textContent.slice(0, 30)}"`;
  const faults = new Set();
  let texts = 0;

  function checkContrast(node, style) {
    let opacity = 1;
    const behind = ancestry(node).map((each) => {
      opacity *= getComputedStyle(each).opacity;
      return [getComputedStyle(each).backgroundColor, opacity];
    });
    const ink = [node instanceof SVGElement ? style.fill : style.color, opacity];
    const [dark, light] = [luminance(behind), luminance([...behind, ink])].sort((a, b) => a - b);
    const ratio = (light + 0.05) / (dark + 0.05);
    texts++;
    if (ratio < (parseFloat(style.fontSize) >= 24 ? 3 : 4.5)) faults.add(`contrast ${ratio.toFixed(2)}: ${name(node)}`);
  }

  for (const node of document.body.querySelectorAll("*")) {
    if (!node.checkVisibility()) continue;
    const hasText = [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim());
    if ((hasText || node.matches("input, select")) && !node.closest(":disabled")) checkContrast(node, getComputedStyle(node));
    if (node.placeholder) checkContrast(node, getComputedStyle(node, "::placeholder"));

    // Something may be wider than its card only inside a box that scrolls, or that ends its text with an ellipsis.
    const mayOverflow = ancestry(node.parentElement)
      .map((each) => getComputedStyle(each))
      .some((style) => style.overflowX === "auto" || style.textOverflow === "ellipsis");
    const edge = node.parentElement.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
    if (!mayOverflow && node.getBoundingClientRect().right > edge + 1) faults.add(`too wide: ${name(node)}`);
  }
  if (document.documentElement.scrollWidth > innerWidth) faults.add("the page scrolls sideways");
  return { texts, faults: [...faults] };
};
