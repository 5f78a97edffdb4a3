// Brings to life each view in the document that is not alive yet, so several can share a notebook.
// Users' text enters the page through append() and properties alone, and so is never markup.
(() => {
  const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const BLUE = [8, 81, 156];

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  const number = (value) => (value === null ? "none" : (value > 0 ? "+" : "") + +value.toPrecision(3));
  const lookUp = (table, name) => (Object.hasOwn(table, name) ? table[name] : undefined);

  function table(headings, rows) {
    const top = element("tr", {}, ...headings.map((text) => element("th", { scope: "col" }, text)));
    const whole = element("table", {}, top, ...rows.map((cells) => element("tr", {}, ...cells)));
    return element("div", { className: "hp-rows" }, whole);
  }

  /** A cell that holds a number, over a bar that runs from its middle. */
  function barCell(value, largest, helpfulSign) {
    const cell = element("td", {}, number(value));
    const [from, to] = [50, 50 + (50 * value) / (largest || 1)].sort((a, b) => a - b);
    const colour = value * helpfulSign < 0 ? "#f4b4a0" : "#a9cfe5";
    cell.style.background = `linear-gradient(90deg, #0000 ${from}%, ${colour} 0 ${to}%, #0000 0)`;
    return cell;
  }

  const largestOf = (values) => Math.max(...values.map(Math.abs));

  function byExample(data, name) {
    const series = data.series.filter(([, byName]) => lookUp(byName, name));
    if (!series.length) return [];
    const rows = data.examples.map((text, i) => [
      element("td", { title: text }, text),
      ...series.map(([, byName]) => barCell(byName[name][i], largestOf(byName[name]), data.helpfulSign)),
    ]);
    const some = rows.length < data.exampleCount ? `: the first ${rows.length} of ${data.exampleCount}` : "";
    const headings = ["example", ...series.map(([title]) => title)];
    return [element("h3", {}, `By example${some}`), table(headings, rows)];
  }

  function edgesOf(data, name) {
    const edges = data.edges.filter(([source, target]) => source === name || target === name);
    if (!edges.length) return [];
    const largest = largestOf(edges.map((edge) => edge[3]));
    const hasExact = edges.some((edge) => edge[4] !== null);
    const rows = edges.map(([source, target, input, effect, exact]) => [
      element("td", {}, (source === name ? `to ${target}` : `from ${source}`) + (input && ` (${input})`)),
      barCell(effect, largest, data.helpfulSign),
      ...(hasExact ? [element("td", {}, exact === null ? "" : number(exact))] : []),
    ]);
    const headings = ["edge", data.edgeMeasure, ...(hasExact ? ["exact score"] : [])];
    return [element("h3", {}, "Edges"), table(headings, rows)];
  }

  /** Return the typed array that Python's pack_array wrote. */
  async function unpackArray(packed, ArrayType) {
    const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new ArrayType(await new Response(stream).arrayBuffer());
  }

  /** Return the state that getState gave when the user left this file, if they have come back. */
  function keepState(root, getState) {
    if (!root.classList.contains("hp-file")) return null; // A notebook has its own history.
    try {
      const storage = sessionStorage;
      addEventListener("pagehide", () => storage.setItem(location.pathname, JSON.stringify(getState())));
      const isReturn = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
      return isReturn ? JSON.parse(storage.getItem(location.pathname)) : null;
    } catch {
      return null; // A sandboxed frame has no storage.
    }
  }

  function paint(canvas, weights, side) {
    const image = new ImageData(side, side);
    weights.forEach((weight, i) => image.data.set([...BLUE, 255 * weight], 4 * i));
    Object.assign(canvas, { width: side, height: side }).getContext("2d").putImageData(image, 0, 0);
  }

  /** One head's attention. The example and the query stay as they are when another is chosen. */
  class Attention {
    constructor(data) {
      this.data = data;
      const options = data.patterns.map(({ name }) => new Option(name));
      // The browser would restore these controls after Back, without any event.
      const autocomplete = "off";
      this.example = element("select", { autocomplete, onchange: () => this.load() }, ...options);
      this.query = element("input", { type: "range", min: 0, autocomplete, oninput: () => this.showQuery() });
      this.tokens = element("p", { className: "hp-tokens" });
      this.strongest = element("p", { className: "hp-strongest", ariaLive: "polite" });
      this.canvas = element("canvas", { role: "img", title: "Queries run down, and keys across." });
      this.parts = [
        element("h3", {}, "Attention"),
        element("label", {}, "Example ", this.example),
        element("label", {}, "From token ", this.query),
        ...[this.tokens, this.strongest, this.canvas],
      ];
    }

    getState() {
      return { example: this.example.selectedIndex, query: this.shown && this.query.valueAsNumber };
    }

    restoreState({ example, query }) {
      this.example.selectedIndex = example;
      this.restoredQuery = query;
    }

    of(name) {
      this.head = this.data.heads.indexOf(name);
      if (this.head < 0 || !this.data.patterns.length) return [];
      this.load();
      return this.parts;
    }

    async load() {
      const patterns = this.data.patterns[this.example.selectedIndex];
      const bytes = await (patterns.bytes ??= unpackArray(patterns.weights, Uint8Array));
      // Something else may have been chosen in the meantime.
      if (patterns !== this.data.patterns[this.example.selectedIndex] || this.head < 0) return;
      const side = patterns.tokens.length;
      // The bytes are [head, query, key], and each is 255 times the root of a weight.
      const own = bytes.subarray(this.head * side ** 2, (this.head + 1) * side ** 2);
      this.weights = Float32Array.from(own, (level) => (level / 255) ** 2);
      if (this.shown !== patterns) Object.assign(this.query, { max: side - 1, value: this.restoredQuery ?? side - 1 });
      this.restoredQuery = undefined;
      this.shown = patterns;
      paint(this.canvas, this.weights, side);
      this.showQuery();
    }

    showQuery() {
      const { tokens } = this.shown;
      const query = this.query.valueAsNumber;
      const row = this.weights.subarray(query * tokens.length, (query + 1) * tokens.length);
      this.tokens.replaceChildren(...tokens.map((token, key) => this.token(token, key, row[key], key === query)));
      const keys = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, 3).filter((key) => row[key] > 0);
      const told = keys.map((key) => `"${tokens[key]}" (${key}) ${row[key].toFixed(2)}`);
      this.strongest.textContent = `"${tokens[query]}" (${query}) attends to ${told.join(", ") || "nothing"}`;
    }

    token(text, key, weight, isQuery) {
      const span = element("span", { title: weight.toFixed(2), className: isQuery ? "hp-chosen" : "" }, text);
      Object.assign(span.style, { background: `rgba(${BLUE}, ${weight})`, color: weight > 0.77 ? "#fff" : "#000" });
      span.onclick = () => {
        this.query.value = key;
        this.showQuery();
      };
      return span;
    }
  }

  /** Return what lies next to a cell or a node in the direction of an arrow, if anything. */
  function neighbour(part, [down, across]) {
    const heatmap = part.closest(".hp-heatmap");
    if (heatmap) {
      const cell = heatmap.rows[part.parentElement.rowIndex + down]?.cells[part.cellIndex + across];
      return cell?.dataset.name === undefined ? undefined : cell;
    }
    const nodes = [...part.parentElement.querySelectorAll("[data-name]")];
    return nodes[nodes.indexOf(part) + down + across];
  }

  /** Show the top tokens of whichever neuron or feature is chosen. */
  async function startUnitBrowser(root, data) {
    const [rowLabels, unitLabels] = data.labels;
    const arrays = { values: await unpackArray(data.values, Float32Array) };
    for (const [name, packed] of Object.entries(data.integers)) arrays[name] = await unpackArray(packed, Int32Array);
    const properties = { autocomplete: "off", oninput: showUnit };
    const row = element("select", properties, ...rowLabels.map((label) => new Option(label)));
    const unit = element("input", { ...properties, type: "number", min: unitLabels[0], max: unitLabels.at(-1) });
    const output = element("div", { ariaLive: "polite" });

    function buildRow(entry) {
      const context = arrays.contextIndices[entry];
      const indices = arrays.tokenIndices.subarray(context * data.width, (context + 1) * data.width);
      const tokens = Array.from(indices, (index) => data.tokens[index]);
      tokens[data.center] = element("mark", {}, tokens[data.center]);
      const numbers = [+arrays.values[entry].toPrecision(4), arrays.examples[context], arrays.positions[context]];
      return [element("td", {}, ...tokens), ...numbers.map((value) => element("td", {}, value))];
    }

    function showUnit() {
      const column = unitLabels.indexOf(unit.valueAsNumber);
      const index = column < 0 ? -1 : arrays.units.indexOf(row.selectedIndex * unitLabels.length + column);
      if (index < 0) return output.replaceChildren(`This page holds no such ${data.axes[1]}.`);
      const rows = Array.from({ length: data.rankCount }, (_, rank) => buildRow(index * data.rankCount + rank));
      output.replaceChildren(table(["context", "value", "example", "pos"], rows));
    }

    const [strongest] = arrays.units;
    const initial = [Math.floor(strongest / unitLabels.length), unitLabels[strongest % unitLabels.length]];
    [row.selectedIndex, unit.value] = keepState(root, () => [row.selectedIndex, unit.value]) ?? initial;
    const labels = [row, unit].map((control, i) => element("label", {}, `${data.axes[i]} `, control));
    root.querySelector(".hp-units").replaceChildren(...labels, output);
    showUnit();
  }

  function start(root) {
    const data = JSON.parse(root.querySelector("script[type='application/json']").textContent);
    if (data.unitBrowser) return startUnitBrowser(root, data.unitBrowser);
    const details = root.querySelector(".hp-details");
    const slider = root.querySelector(".hp-thinning input");
    let chosenName;
    const attention = new Attention(data);
    const pictures = [...root.querySelectorAll(".hp-heatmap, .hp-graph")];
    const paths = [...root.querySelectorAll(".hp-graph path")]; // In the order of data.edges.

    function choose(name) {
      chosenName = name;
      for (const picture of pictures) {
        const parts = [...picture.querySelectorAll("[data-name]")];
        const chosen = parts.find((part) => part.dataset.name === name);
        for (const part of parts) {
          part.classList.toggle("hp-chosen", part === chosen);
          part.tabIndex = part === (chosen ?? parts[0]) ? 0 : -1; // Tab stops once in each picture.
        }
      }
      paths.forEach((path, i) => path.classList.toggle("hp-chosen", data.edges[i].includes(name)));
      details.replaceChildren(
        element("h2", { ariaLive: "polite" }, name),
        ...(lookUp(data.facts, name) ?? []).map((line) => element("p", {}, line)),
        ...[...attention.of(name), ...byExample(data, name), ...edgesOf(data, name)],
      );
    }

    /** Where the details do not fit beside the pictures, put them under the one that is used. */
    function revealDetails(picture) {
      const explorer = root.querySelector(".hp-explorer");
      explorer.append(details);
      const isBelow = details.getBoundingClientRect().left < explorer.firstElementChild.getBoundingClientRect().right;
      if (isBelow) (picture.closest(".hp-scroll") ?? picture).after(details);
      details.scrollIntoView({ block: "nearest" });
    }

    function showEdges() {
      const show = (part, i) => part.setAttribute("display", +i < +slider.value ? "inline" : "none");
      paths.forEach(show);
      for (const label of root.querySelectorAll(".hp-pos")) show(label, label.dataset.edge);
      root.querySelector(".hp-thinning output").value = slider.value;
    }

    for (const picture of pictures) {
      picture.addEventListener("click", ({ target }) => {
        const part = target.closest("[data-name]");
        if (!part) return;
        choose(part.dataset.name);
        revealDetails(picture);
      });
      picture.addEventListener("keydown", (event) => {
        const isArrow = Object.hasOwn(ARROWS, event.key);
        if (!isArrow && event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        event.stopPropagation(); // A notebook would move to another of its cells.
        const part = (isArrow && neighbour(event.target, ARROWS[event.key])) || event.target;
        choose(part.dataset.name);
        revealDetails(picture);
        part.focus();
      });
    }
    slider?.addEventListener("input", showEdges);
    const saved = keepState(root, () => ({ name: chosenName, edges: slider?.value, ...attention.getState() }));
    if (saved) attention.restoreState(saved);
    if (saved && slider) {
      slider.value = saved.edges;
      showEdges();
    }
    choose(saved?.name ?? data.first);
  }

  for (const root of document.querySelectorAll(".hookpatch:has(> script[type='application/json'])")) {
    if (!root.isAlive) start(Object.assign(root, { isAlive: true }));
  }
})();
