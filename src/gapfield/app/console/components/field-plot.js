// A vector field plot. A class is a pole whose charge is its membership.

import { createSvg, setAttributes, setChildren } from "../lib/dom.js";
import { truncateMiddle } from "../lib/format.js";

const GRID_SPACING = 18;
const SOFTENING = 900;
const MARGIN = 36;
const LABEL_END_LENGTH = 7;

/** Vectors are omitted where `isMasked(x, y)` is true. */
export function createFieldPlot(width, height, isMasked = () => false) {
  const vectors = [];
  for (let y = GRID_SPACING / 2; y < height; y += GRID_SPACING) {
    for (let x = GRID_SPACING / 2; x < width; x += GRID_SPACING) {
      if (!isMasked(x, y)) vectors.push({ x, y, angle: 0, line: createVectorLine(x, y) });
    }
  }
  const lines = vectors.map(({ line }) => line);
  const poleGroup = createSvg("g");
  const recordMarker = createSvg("circle.record", { r: 6 });
  const attributes = { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true };
  const element = createSvg("svg.field-plot", attributes, lines, poleGroup, recordMarker);

  /** Draw `{name, membership, color}` items, with the record at their weighted centroid. */
  function drawClasses(classes) {
    const poles = classes.map((item, index) => ({
      ...item,
      ...getPolePosition(index, classes.length),
    }));
    const total = sumBy(poles, ({ membership }) => membership);
    const getCentroid = (axis) =>
      `${sumBy(poles, (pole) => pole[axis] * pole.membership) / total}px`;
    for (const vector of vectors) updateVector(vector, poles);
    setChildren(poleGroup, poles.map(renderPole));
    setAttributes(recordMarker, { "--x": getCentroid("x"), "--y": getCentroid("y") });
  }

  function getPolePosition(index, poleCount) {
    const angle = 2 * Math.PI * (index / poleCount) + (poleCount === 2 ? Math.PI : -Math.PI / 2);
    // The base of an inscribed triangle is at half the radius, so it is moved to the bottom edge.
    const yOffset = poleCount === 3 && index ? 1 : Math.sin(angle);
    return {
      x: width / 2 + Math.cos(angle) * (width / 2 - 1.5 * MARGIN),
      y: height / 2 + yOffset * (height / 2 - MARGIN),
    };
  }

  return { element, drawClasses };
}

const sumBy = (items, getValue) => items.reduce((sum, item) => sum + getValue(item), 0);
const createVectorLine = (x, y) =>
  createSvg("line", { x1: -4.5, x2: 4.5, "--x": `${x}px`, "--y": `${y}px` });

function renderPole({ x, y, membership, color, name = "" }) {
  const radius = 5 + 10 * Math.sqrt(membership);
  const circle = createSvg("circle", { cx: x, cy: y, r: radius });
  const labelY = y < 2 * MARGIN ? y - radius - 5 : y + radius + 14;
  const label = createSvg("text", { x, y: labelY }, truncateMiddle(name, LABEL_END_LENGTH));
  return createSvg("g.pole", { "--color": color }, circle, label);
}

function updateVector(vector, poles) {
  const forces = poles.map(({ x, y, membership, color }) => {
    const [dx, dy] = [x - vector.x, y - vector.y];
    return { dx, dy, color, magnitude: membership / (dx * dx + dy * dy + SOFTENING) };
  });
  const angle = Math.atan2(
    sumBy(forces, ({ dy, magnitude }) => dy * magnitude),
    sumBy(forces, ({ dx, magnitude }) => dx * magnitude),
  );
  // A line is symmetric under rotation by π, so animate to the nearest equivalent angle.
  vector.angle = angle + Math.round((vector.angle - angle) / Math.PI) * Math.PI;
  const { color, magnitude } = forces.reduce((a, b) => (b.magnitude > a.magnitude ? b : a));
  const opacity = Math.min(1, 1.3 * (magnitude * SOFTENING) ** 0.3);
  setAttributes(vector.line, {
    "--angle": `${vector.angle}rad`,
    "--color": color,
    "--opacity": opacity,
  });
}
