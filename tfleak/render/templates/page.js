// Adds values, zoom and highlighting to a page that is complete without them.
//
// drawing.py has placed everything by percentages of the whole chart, and its `data` method writes
// the JSON that is read here. The user's text is only ever copied between elements, never parsed.
"use strict";

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const WHOLE = { left: 0, right: 100 };
const NARROWEST_VIEW = 0.01; // percent. Positions are not precise enough for a narrower one
const ZOOM_FACTOR = 2;
const MIN_DRAG_PIXELS = 8; // a shorter drag is a click
const PIXELS_PER_X_TICK = 80;
const MAX_Y_TICKS = 6;
const MIN_EPOCH_LABEL_PIXELS = 34;
const MAX_TIP_ROWS = 4; // with more series, the tip has only the totals and the chosen band
const SAMPLES_PER_PAGE_KEY = 10;

// Formatting

function formatSize(bytes) {
  let power = 0;
  while (Math.abs(bytes) >= 999.5 * 1024 ** power && power < SIZE_UNITS.length - 1) {
    power += 1;
  }
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${SIZE_UNITS[power]}`;
}

/** Return at most `count` numbers from `low` to `high`, spaced by 1, 2 or 5 times a power of ten. */
function roundTicks(low, high, count, smallestGap) {
  const least = Math.max((high - low) / count, smallestGap);
  const magnitude = 10 ** Math.floor(Math.log10(least));
  const gap = [1, 2, 5, 10].map((digit) => digit * magnitude).find((gap) => gap >= least);
  const ticks = [];
  for (let multiple = Math.ceil(low / gap); multiple * gap <= high; multiple += 1) {
    ticks.push(multiple * gap + 0); // adding 0 turns -0 into 0
  }
  return ticks;
}

/** Return sizes up to `top` that are round in the unit in which the highest is written. */
function sizeTicks(top) {
  const unit = 1024 ** Math.max(Math.floor(Math.log(top) / Math.log(1024)), 0);
  const smallestGap = unit > 1 ? 0.5 : 1;
  return roundTicks(0, top / unit, MAX_Y_TICKS, smallestGap).map((tick) => tick * unit);
}

function isKnown(value) {
  return typeof value === "number";
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Highlighting. An element's data-bands attribute lists the bands that it stands for.

function bandsOf(element) {
  const owner = element?.closest("[data-bands]");
  return owner ? owner.dataset.bands.split(" ").filter(Boolean) : [];
}

/** Mark all that stands for one of these bands. If `dimsOthers`, fade the rest of their charts. */
function highlight(bands, dimsOthers) {
  for (const element of document.querySelectorAll("[data-bands]")) {
    element.classList.toggle("lit", bandsOf(element).some((band) => bands.includes(band)));
  }
  for (const chart of document.querySelectorAll(".chart")) {
    chart.classList.toggle("dimmed", dimsOthers && chart.querySelector(".lit") !== null);
  }
}

/** Highlight the bands of an element, or else those of the element that has the focus. */
function highlightFor(element) {
  if (element?.closest(".area")) {
    return; // the chart highlights its chosen band
  }
  const bands = bandsOf(element);
  highlight(bands.length ? bands : bandsOf(document.activeElement), true);
}

// Charts

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.data = JSON.parse(figure.querySelector("script").textContent);
    this.area = figure.querySelector(".area");
    this.tip = figure.querySelector(".tip");
    this.entries = [...figure.querySelectorAll(".key .entry")];
    // What the page says before it is pointed at or zoomed.
    this.peaks = this.entries.map((entry) => entry.querySelector("b").textContent);
    this.peaksTitle = figure.querySelector(".moment").textContent;
    this.xTicks = [...figure.querySelector(".x-ticks").children];
    this.yTicks = [...figure.querySelector(".y-ticks").children];
    this.places = new Map();
    for (const mark of [...figure.querySelector(".marks").children, ...this.xTicks]) {
      const [x, y] = ["x", "y"].map((name) => parseFloat(mark.getAttribute(name)));
      this.places.set(mark, { x, y });
    }

    this.view = WHOLE;
    this.band = this.data.main; // the series that the cursor is on, or -1
    const values = this.data.values[this.band];
    this.sample = Math.max(values.indexOf(Math.max(...values)), 0); // the cursor's
    this.alone = null; // the series that is shown without the others
    this.selectionStart = null;
    this.isReading = false;

    this.enableControls();
    this.listenToPointer();
    this.listenToKeyboard();
    this.thinEpochLabels();
  }

  enableControls() {
    const help = this.figure.querySelector(".help");
    const zoom = this.figure.querySelector(".zoom");
    help.hidden = zoom.hidden = false;
    this.area.tabIndex = 0;
    this.area.setAttribute("role", "application");
    this.area.setAttribute("aria-label", this.area.firstElementChild.getAttribute("aria-label"));
    this.area.setAttribute("aria-describedby", help.id);
    // These are the tooltips of a page without scripts.
    this.area.querySelectorAll("title").forEach((title) => title.remove());

    const actions = {
      in: () => this.zoomBy(ZOOM_FACTOR),
      out: () => this.zoomBy(1 / ZOOM_FACTOR),
      reset: () => this.reset(),
    };
    for (const button of zoom.children) {
      button.addEventListener("click", () => {
        actions[button.dataset.zoom]();
        if (button.disabled) {
          this.area.focus(); // a disabled button would lose the keyboard's place in the page
        }
      });
    }
  }

  listenToPointer() {
    const area = this.area;
    area.addEventListener("pointerdown", (event) => {
      this.pointAt(event);
      // A finger that drags reads values, so only a mouse or pen selects a range.
      if (event.pointerType !== "touch" && event.button === 0 && !event.target.closest("a")) {
        this.selectionStart = this.positionOf(event);
        area.setPointerCapture(event.pointerId);
      }
    });
    area.addEventListener("pointermove", (event) => {
      this.pointAt(event);
      this.showSelection(this.positionOf(event));
    });
    area.addEventListener("pointerup", (event) => this.zoomToSelection(this.positionOf(event)));
    area.addEventListener("pointercancel", () => this.stopReading());
    area.addEventListener("pointerleave", (event) => {
      if (event.pointerType !== "touch") {
        this.stopReading();
      }
    });
    area.addEventListener("dblclick", () => this.reset());
    this.entries.forEach((entry, series) => {
      entry.toggleAttribute("data-can-be-alone", this.shapeOf(series) !== null);
      entry.addEventListener("click", (event) => {
        if (!event.target.closest("a")) {
          this.toggleAlone(series);
        }
      });
    });
    document.addEventListener("pointerdown", (event) => {
      if (this.isReading && !this.figure.contains(event.target)) {
        this.stopReading();
      }
    });
  }

  listenToKeyboard() {
    const moves = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageUp: -SAMPLES_PER_PAGE_KEY,
      PageDown: SAMPLES_PER_PAGE_KEY,
      Home: -Infinity,
      End: Infinity,
    };
    const actions = {
      ArrowUp: () => (this.band = Math.max(this.band - 1, 0)),
      ArrowDown: () => (this.band = Math.min(this.band + 1, this.entries.length - 1)),
      Enter: () => this.zoomToSelection(this.data.xs[this.sample]),
      "+": () => this.zoomBy(ZOOM_FACTOR),
      "=": () => this.zoomBy(ZOOM_FACTOR), // the same key without Shift
      "-": () => this.zoomBy(1 / ZOOM_FACTOR),
      " ": () => this.toggleAlone(this.band),
      Escape: () => this.reset(),
    };
    this.area.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) {
        return;
      }
      if (event.key in moves) {
        this.moveCursor(moves[event.key], event.shiftKey);
      } else if (event.key in actions) {
        actions[event.key]();
      } else {
        return;
      }
      event.preventDefault();
      this.showValues();
    });
    this.area.addEventListener("focus", () => this.showValues());
    this.area.addEventListener("blur", () => this.stopReading());
  }

  // Positions

  /** Convert a percentage of the whole chart to a percentage of the part that is in view. */
  inView(x) {
    return (100 * (x - this.view.left)) / (this.view.right - this.view.left);
  }

  /** Return where the pointer is, as a percentage of the whole chart. */
  positionOf(event) {
    const box = this.area.getBoundingClientRect();
    const share = clamp((event.clientX - box.left) / box.width, 0, 1);
    return this.view.left + share * (this.view.right - this.view.left);
  }

  /** Return the sample that is nearest to a position, among those in view if there are any. */
  nearestSample(position) {
    const distances = this.data.xs.map((x) => {
      const isInView = x >= this.view.left && x <= this.view.right;
      return Math.abs(x - position) + (isInView ? 0 : 100);
    });
    return distances.indexOf(Math.min(...distances));
  }

  // Values

  pointAt(event) {
    this.sample = this.nearestSample(this.positionOf(event));
    // The event's target stays the same throughout a drag.
    const [band] = bandsOf(document.elementFromPoint(event.clientX, event.clientY));
    this.band = this.entries.findIndex((entry) => entry.dataset.bands === band);
    this.showValues();
  }

  /** Move the cursor by some samples, and the view with it if it would leave the view. */
  moveCursor(samples, selects) {
    const xs = this.data.xs;
    this.selectionStart = selects ? (this.selectionStart ?? xs[this.sample]) : null;
    this.sample = clamp(this.sample + samples, 0, xs.length - 1);
    const x = xs[this.sample];
    const shift = x - clamp(x, this.view.left, this.view.right);
    if (shift) {
      this.showRange(this.view.left + shift, this.view.right + shift);
    }
    this.showSelection(x);
  }

  /** Format a series at the cursor, or return "". A value between its samples is an estimate. */
  valueOf(series) {
    const { xs } = this.data;
    const values = this.data.values[series];
    if (isKnown(values[this.sample])) {
      return formatSize(values[this.sample]);
    }
    const before = values.findLastIndex((value, index) => index < this.sample && isKnown(value));
    const after = values.findIndex((value, index) => index > this.sample && isKnown(value));
    if (before < 0 || after < 0) {
      return "";
    }
    const share = (xs[this.sample] - xs[before]) / (xs[after] - xs[before] || 1);
    return `~${formatSize(values[before] + share * (values[after] - values[before]))}`;
  }

  /** Show every value at the cursor in the legend, and the main ones beside the cursor. */
  showValues() {
    this.isReading = true;
    const moment = this.figure.querySelector(".moment");
    const values = this.entries.map((_, series) => this.valueOf(series));
    const showsAll = values.filter(Boolean).length <= MAX_TIP_ROWS;
    moment.textContent = this.data.moments[this.sample];

    const title = document.createElement("small");
    title.textContent = moment.textContent;
    this.tip.replaceChildren(title);
    this.entries.forEach((entry, series) => {
      entry.querySelector("b").textContent = values[series] || "-";
      if (values[series] && (showsAll || series === this.band || entry.querySelector("i.line"))) {
        const row = document.createElement("div");
        row.className = "entry";
        row.append(...[...entry.children].map((child) => child.cloneNode(true)));
        row.querySelectorAll("a").forEach((link) => link.removeAttribute("href"));
        this.tip.append(row);
      }
    });
    this.placeCursor();
    highlight(bandsOf(this.entries[this.band]), false);
  }

  /** Put the cursor on its sample, and the tip on the side of it that has more room. */
  placeCursor() {
    const percent = clamp(this.inView(this.data.xs[this.sample]), 0, 100);
    const cursor = this.figure.querySelector(".cursor");
    cursor.hidden = false;
    cursor.style.left = `${percent}%`;

    const gap = 12;
    const { clientWidth, offsetLeft } = this.area;
    const x = (percent / 100) * clientWidth;
    const left = percent < 50 ? x + gap : x - gap - this.tip.offsetWidth;
    this.tip.style.left = `${clamp(left, -offsetLeft, clientWidth - this.tip.offsetWidth)}px`;
  }

  stopReading() {
    this.isReading = false;
    this.selectionStart = null;
    this.showSelection();
    this.tip.replaceChildren();
    this.figure.querySelector(".cursor").hidden = true;
    this.figure.querySelector(".moment").textContent = this.peaksTitle;
    this.entries.forEach((entry, series) => {
      entry.querySelector("b").textContent = this.peaks[series];
    });
    highlight([], false);
  }

  // Zoom

  showSelection(end) {
    const selection = this.figure.querySelector(".selection");
    selection.hidden = this.selectionStart === null;
    if (!selection.hidden) {
      const ends = [this.selectionStart, end].map((x) => clamp(this.inView(x), 0, 100));
      selection.style.left = `${Math.min(...ends)}%`;
      selection.style.right = `${100 - Math.max(...ends)}%`;
    }
  }

  zoomToSelection(end) {
    const start = this.selectionStart ?? end;
    const share = Math.abs(this.inView(end) - this.inView(start)) / 100;
    this.selectionStart = null;
    this.showSelection();
    if (share * this.area.clientWidth >= MIN_DRAG_PIXELS) {
      this.setView({ left: Math.min(start, end), right: Math.max(start, end) });
    }
  }

  reset() {
    this.toggleAlone(this.alone);
    this.setView(WHOLE);
  }

  /** Return the path of a series, or null if it has none of its own, as the forecast has not. */
  shapeOf(series) {
    const band = this.entries[series]?.dataset.bands;
    return this.figure.querySelector(`.shapes [data-bands="${band}"]`);
  }

  /** Draw one series up from zero, on a scale of its own. Given the same again, draw them all. */
  toggleAlone(series) {
    const stacked = this.shapeOf(series);
    if (!stacked) {
      return;
    }
    this.figure.querySelector(".shapes .alone")?.remove();
    this.alone = series === this.alone ? null : series;
    this.entries.forEach((entry, index) => entry.classList.toggle("alone", index === this.alone));
    if (this.alone !== null) {
      const points = this.data.values[series]
        .map((bytes, sample) => [this.data.xs[sample], bytes])
        .filter(([, bytes]) => isKnown(bytes))
        .map(([x, bytes]) => [x, 100 - (100 * bytes) / this.data.top]);
      if (stacked.classList.contains("fill")) {
        points.unshift([points[0][0], 100]);
        points.push([points.at(-1)[0], 100]);
      }
      const shape = stacked.cloneNode();
      shape.classList.add("alone");
      shape.setAttribute("d", `M${points.join(" ")}`);
      stacked.parentNode.append(shape);
    }
    this.showRange(this.view.left, this.view.right);
  }

  /** Zoom in or out around the cursor. */
  zoomBy(factor) {
    const centre = this.data.xs[this.sample];
    const width = (this.view.right - this.view.left) / factor;
    this.setView({ left: centre - width / 2, right: centre + width / 2 });
  }

  /** Zoom to a range, and keep the cursor in it. */
  setView({ left, right }) {
    this.selectionStart = null;
    this.showSelection();
    this.showRange(left, right);
    this.sample = this.nearestSample(this.data.xs[this.sample]);
    if (this.isReading) {
      this.showValues();
    }
  }

  /** Redraw the chart for a range, which is moved or widened if it is not a possible one. */
  showRange(left, right) {
    const width = clamp(right - left, NARROWEST_VIEW, 100);
    const start = clamp(left, 0, 100 - width);
    const isWhole = width === 100 && this.alone === null;
    this.view = { left: start, right: start + width };
    const top = isWhole ? this.data.top : this.data.headroom * this.highestInView();
    const height = (100 * top) / this.data.top;

    const shapes = this.figure.querySelector(".shapes");
    shapes.setAttribute("viewBox", `${start} ${100 - height} ${width} ${height}`);
    this.drawXTicks(width === 100);
    this.drawYTicks(isWhole, top);
    for (const [mark, { x, y }] of this.places) {
      const placed = { x: this.inView(x), y: 100 - (100 * (100 - y)) / height };
      let isOutside = false;
      for (const [name, percent] of Object.entries(placed)) {
        if (!Number.isNaN(percent)) { // a line across the chart has only one coordinate
          mark.setAttribute(name, `${percent}%`);
          isOutside ||= percent < 0 || percent > 100.01;
        }
      }
      mark.classList.toggle("outside", isOutside);
    }
    this.thinEpochLabels();

    const isDisabled = { in: width === NARROWEST_VIEW, out: width === 100, reset: isWhole };
    for (const button of this.figure.querySelector(".zoom").children) {
      button.disabled = isDisabled[button.dataset.zoom];
    }
  }

  /** Return the highest value in view, or at the samples on either side of the view. */
  highestInView() {
    const { xs } = this.data;
    // No stack needs adding up, because a chart with stacked bands also has their total.
    const series = this.alone === null ? this.data.values : [this.data.values[this.alone]];
    let highest = 1;
    for (const values of series) {
      const known = xs.map((x, sample) => [x, values[sample]]).filter(([, bytes]) => isKnown(bytes));
      if (!known.length || known[0][0] > this.view.right || known.at(-1)[0] < this.view.left) {
        continue;
      }
      const first = known.findLastIndex(([x]) => x <= this.view.left);
      const last = known.findIndex(([x]) => x >= this.view.right);
      const near = known.slice(Math.max(first, 0), last < 0 ? known.length : last + 1);
      highest = Math.max(highest, ...near.map(([, bytes]) => bytes));
    }
    return highest;
  }

  drawXTicks(isWhole) {
    const group = this.figure.querySelector(".x-ticks");
    if (isWhole) {
      group.replaceChildren(...this.xTicks);
      return;
    }
    const { axis, xs, measured } = this.data;
    const valueAt = (x) => (axis.left + (x / 100) * axis.width) / axis.unit;
    const positionOf = (value) => (100 * (value * axis.unit - axis.left)) / axis.width;
    // The forecast has a scale of its own, so it keeps the ticks that it was drawn with.
    const ofForecast = this.xTicks.filter((tick) => this.places.get(tick).x >= xs[measured]);
    const tickWidth = ((this.view.right - this.view.left) * PIXELS_PER_X_TICK) / this.area.clientWidth;
    const end = ofForecast.length ? xs[measured] - tickWidth / 2 : 100;

    const count = Math.max(this.area.clientWidth / PIXELS_PER_X_TICK, 3);
    const smallestGap = axis.isTime ? 0.001 : 1;
    const values = roundTicks(valueAt(this.view.left), valueAt(this.view.right), count, smallestGap);
    const ticks = [];
    for (const value of values) {
      const isMeasured = value * axis.unit >= axis.first && value * axis.unit <= axis.last;
      if (isMeasured && positionOf(value) <= end && this.xTicks.length) {
        const text = value.toLocaleString("en-US");
        ticks.push(copyTick(this.xTicks[0], "x", this.inView(positionOf(value)), text));
      }
    }
    group.replaceChildren(...ticks, ...ofForecast);
  }

  drawYTicks(isWhole, top) {
    let ticks = this.yTicks;
    if (!isWhole) {
      ticks = sizeTicks(top).map((bytes) =>
        copyTick(this.yTicks[0], "y", 100 - (100 * bytes) / top, formatSize(bytes)),
      );
    }
    this.figure.querySelector(".y-ticks").replaceChildren(...ticks);
  }

  /** Show the number of each epoch that there is room for. */
  thinEpochLabels() {
    let lastShown = -Infinity;
    for (const epoch of this.figure.querySelectorAll(".epoch:not(.outside)")) {
      const pixels = (parseFloat(epoch.getAttribute("x")) / 100) * this.area.clientWidth;
      const isCrowded = pixels - lastShown < MIN_EPOCH_LABEL_PIXELS;
      epoch.classList.toggle("crowded", isCrowded);
      if (!isCrowded) {
        lastShown = pixels;
      }
    }
  }
}

function copyTick(model, coordinate, percent, text) {
  const tick = model.cloneNode(true);
  tick.classList.remove("outside");
  tick.setAttribute(coordinate, `${percent}%`);
  tick.querySelector("text").textContent = text;
  return tick;
}

// The page

document.querySelectorAll("figure").forEach((figure) => new Chart(figure));

// Not "pointerover", which also comes when following a link scrolls the page under the pointer.
document.addEventListener("pointermove", (event) => highlightFor(event.target));
document.addEventListener("focusin", (event) => highlightFor(event.target));

// In a notebook's frame, the browser would follow "#finding-1" to the notebook's own address.
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (link) {
    event.preventDefault();
    const target = document.getElementById(link.getAttribute("href").slice(1));
    (target.closest("figure") ?? target).scrollIntoView({ block: "nearest" });
    target.focus();
  }
});

// Paper cannot be unfolded.
let foldedOnScreen = [];
addEventListener("beforeprint", () => {
  foldedOnScreen = [...document.querySelectorAll("details:not([open])")];
  foldedOnScreen.forEach((section) => (section.open = true));
});
addEventListener("afterprint", () => foldedOnScreen.forEach((section) => (section.open = false)));
