// The sentences that say what a view's numbers and axes mean.

import { formatCount, formatNumber } from "./format.js";

export function describeDistanceUnit({ metric, scale, projection }) {
  if (metric === "haversine") return "in km along the Earth's surface";
  if (metric === "cosine") return "between vectors of unit length, from 0 to 2";
  const unit = scale ? "in scaled units: each column is divided by its scale" : "in the units of the columns";
  return projection ? `${unit}, after a random projection` : unit;
}

export function describeCost({ objective, metric, opening_cost: openingCost }) {
  const unit = metric === "haversine" ? `, in km${objective === "k-means" ? "²" : ""}` : "";
  const measure = { "k-means": "Sum of squared distances", "k-center": "Largest distance" }[objective];
  return `${measure ?? "Sum of distances"} to the centres${unit}${openingCost ? ", plus opening costs" : ""}`;
}

export function describeAxes({ scene, dim, clustering }) {
  if (scene.geographic) return "";
  const [x, y] = scene.axis_names;
  if (dim === 1) return `The axis is ${x}.`;
  if (dim === 2 && clustering.metric !== "cosine") return `Across: ${x}. Up: ${y}.`;
  return `The axes are two principal components: the directions in which the ${formatNumber(dim)} coordinates vary most.`;
}

export function describeDots({ clustering, scene }) {
  const { exact, points, coreset_size: coresetSize } = clustering;
  if (!scene.dots.length) return "Rings are centres. The points are not available for this clustering.";
  const drawnNote = scene.dots.length < coresetSize ? `, ${formatNumber(scene.dots.length)} of them drawn` : "";
  if (!exact) {
    return `Rings are centres. Dots are the coreset, a weighted sample of ${formatCount(coresetSize, "point")}${drawnNote}.`;
  }
  const positionsNote = coresetSize < points ? `, at ${formatCount(coresetSize, "distinct position")}` : "";
  return `Rings are centres. Dots are all ${formatCount(points, "point")}${positionsNote}${drawnNote}.`;
}

export function describeConstraints({ constraints, outlier_weight: outlierWeight }) {
  if (!constraints) return "";
  const descriptions = Object.entries(constraints).map(([name, value]) =>
    value === true ? name : `${name} ${formatNumber(value)}`,
  );
  return `Constraints: ${descriptions.join(", ")}.${outlierWeight ? ` Left out: ${formatNumber(outlierWeight)}.` : ""}`;
}

export function describeHiddenMarkers({ unlabelled, undrawn, centersOutside, dotsOutside }) {
  const outside = [[centersOutside, "centre"], [dotsOutside, "dot"]].filter(([count]) => count);
  return [
    undrawn ? `Zoom in for ${formatCount(undrawn, "more ring")}.` : "",
    unlabelled && !undrawn ? `Zoom in for ${formatCount(unlabelled, "more label")}.` : "",
    outside.length ? `Out of view: ${outside.map((each) => formatCount(...each)).join(" and ")}.` : "",
  ].join(" ").trim();
}
