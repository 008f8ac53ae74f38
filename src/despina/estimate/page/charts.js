// The roofline and the scaling curve. Each is drawn at its true width, so that its text keeps its size.
const CHART_HEIGHT = 280;
const MARGIN = { left: 46, right: 10, top: 24, bottom: 40 };

const linear = (low, high, from, to) => (value) => from + ((to - from) * (value - low)) / (high - low);
function logarithmic(low, high, from, to) {
  const scale = linear(Math.log(low), Math.log(high), from, to);
  return (value) => scale(Math.log(value));
}
const { format: tick } = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const decadeBelow = (value) => 10 ** Math.floor(Math.log10(value));
function decades(low, high) {
  const count = Math.floor(Math.log10(high / low) + 1e-9) + 1;
  return Array.from({ length: count }, (_, index) => low * 10 ** index);
}
const path = (kind, points, style = "") => svg("polyline", { class: kind, points: points.join(" "), style });
const text = (x, y, anchor, words, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, words);

function frameOf(id) {
  const width = Math.max(240, byId(id).clientWidth);
  return {
    width,
    left: MARGIN.left,
    right: width - MARGIN.right,
    top: MARGIN.top,
    bottom: CHART_HEIGHT - MARGIN.bottom,
  };
}

function horizontalGrid(frame, values, y) {
  return values.map((value) => [
    path("grid", [
      [frame.left, y(value)],
      [frame.right, y(value)],
    ]),
    text(frame.left - 8, y(value) + 4, "end", tick(value)),
  ]);
}

function draw(id, frame, xTitle, yTitle, ...parts) {
  const titles = [
    text((frame.left + frame.right) / 2, CHART_HEIGHT - 4, "middle", xTitle),
    text(0, 10, "start", yTitle),
  ];
  const attributes = { width: frame.width, height: CHART_HEIGHT, role: "img", "aria-label": `${yTitle} by ${xTitle}` };
  show(id, svg("svg", attributes, titles, parts));
}

// In the font of `.chart .label`, whichever of its families this browser has.
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `550 11.5px ${getComputedStyle(document.body).fontFamily}`;
const labelWidth = (words) => ruler.measureText(words).width + 2;

// Puts each label on the first side of its mark where it covers no other label or mark. The rest keep their tooltips.
function labelsBeside(frame, marks, isClear) {
  const boxes = marks.map(({ x, y, radius }) => [x - radius, y - radius, x + radius, y + radius]);
  const collide = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
  return marks.map(({ x, y, radius, name, style }) => {
    const [width, gap] = [labelWidth(name), radius + 3];
    const sides = [
      [x + gap, y - 4],
      [x - width / 2, y + gap],
      [x - gap - width, y - 6],
      [x, y + gap],
      [x - width, y + gap],
    ];
    const box = [0, 12, 24]
      .flatMap((drop) => sides.map(([left, top]) => [left, top + drop, left + width, top + drop + 12]))
      .filter((box) => box[0] > frame.left && box[2] < frame.width && box[3] < frame.bottom && isClear(box))
      .find((box) => !boxes.some((other) => collide(box, other)));
    if (!box) return [];
    boxes.push(box);
    const leader =
      box[1] > y + gap + 6
        ? path(
            "leader",
            [
              [x, y + radius],
              [Math.min(Math.max(x, box[0]), box[2]), box[1]],
            ],
            style,
          )
        : [];
    return [leader, text(box[0], box[3] - 2, "start", name, { class: "label", style })];
  });
}

function rooflineWork(timing) {
  return ["prefill", "decode"]
    .filter((phase) => timing?.[phase].steps)
    .flatMap((phase) =>
      timing[phase].work
        .filter((work) => work.flops)
        .map((work) => ({
          phase,
          name: work.name,
          intensity: work.flops / work.bytes,
          tflops: work.flops / work.seconds / 1e12,
          share: (work.seconds * timing[phase].steps) / timing.total_s,
        })),
    )
    .sort((a, b) => b.share - a.share);
}

function drawRoofline({ setup, timing }) {
  const frame = frameOf("roofline");
  const { gpu } = setup;
  const slope = gpu.gb_per_s / 1e3;
  const rates = [...new Set(["bf16", formulas.rate_on(gpu, setup.precision)])];
  const work = rooflineWork(timing);
  // An indexer, or a matrix in a format of its own, may run at a higher rate than the other weights.
  for (const rate of ["fp8", "fp4"])
    if (gpu.tflops[rate] && work.some((point) => rates.every((shown) => point.tflops > gpu.tflops[shown])))
      rates.push(rate);
  const peak = Math.max(...rates.map((rate) => gpu.tflops[rate]));
  const intensities = work.map((point) => point.intensity);
  const xLow = decadeBelow(Math.min(10, peak / slope / 10, ...intensities.map((value) => value / 1.3)));
  const xHigh = Math.max((15 * peak) / slope, ...intensities.map((value) => value * 2));
  const yLow = decadeBelow(Math.min(xLow * slope, ...work.map((point) => point.tflops / 1.3)));
  const x = logarithmic(xLow, xHigh, frame.left, frame.right);
  const y = logarithmic(yLow, 2 * peak, frame.bottom, frame.top);

  const roofs = rates.map((rate) => {
    const tflops = gpu.tflops[rate];
    const corner = Math.max(xLow, tflops / slope);
    const level = [
      [x(corner), y(tflops)],
      [frame.right, y(tflops)],
    ];
    return tflops === peak ? path("curve", [[frame.left, y(xLow * slope)], ...level]) : path("guide", level);
  });
  const peakLabel = `${rates.at(-1).toUpperCase()} peak, ${figure(gpu.tflops[rates.at(-1)])}`;
  const peakY = y(gpu.tflops[rates.at(-1)]) - 6;
  const angle = (Math.atan2(y(10) - y(1), x(10) - x(1)) * 180) / Math.PI;
  const slopeLabel = text(14, -7, "start", `${figure(gpu.gb_per_s)} GB/s`, {
    transform: `translate(${frame.left} ${y(xLow * slope)}) rotate(${angle})`,
  });
  // Work lies under the roof, and so do its labels.
  const isUnderRoof = ([left, top]) =>
    top >= y(Math.min(peak, xLow * slope * 10 ** ((left - x(xLow)) / (x(10) - x(1)))));
  const marks = work.map((point) => ({
    ...point,
    x: x(point.intensity),
    y: y(point.tflops),
    radius: 3.5 + 7 * Math.sqrt(point.share),
    style: tone(point.phase),
  }));
  draw(
    "roofline",
    frame,
    "FLOPs for each byte moved",
    "TFLOP/s",
    horizontalGrid(frame, decades(yLow, 2 * peak), y),
    decades(xLow, xHigh / 1.3).map((value) => text(x(value), frame.bottom + 16, "middle", tick(value))),
    roofs,
    slopeLabel,
    text(frame.right, peakY, "end", peakLabel),
    marks.map((mark) => {
      const facts = `${figure(mark.tflops)} TFLOP/s at ${figure(mark.intensity)} FLOPs a byte, ${percent(mark.share)} of the time`;
      const circle = { class: "mark", cx: mark.x, cy: mark.y, r: mark.radius, style: mark.style };
      return svg("circle", circle, svg("title", {}, `${mark.name} in ${mark.phase}: ${facts}`));
    }),
    labelsBeside(frame, marks, isUnderRoof),
  );
  const phases = [...new Set(work.map((point) => point.phase))].sort().reverse();
  const lower =
    rates.length > 1 ? html("span", { class: "swatch dashed" }, `BF16 peak, ${figure(gpu.tflops.bf16)}`) : [];
  show(
    "roofline_key",
    phases.map((phase) => swatch("span", phase, phase)),
    lower,
  );
}

function roundTicks(most) {
  const decade = decadeBelow(most / 5);
  const step = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => most / size <= 5);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

function drawScaling({ setup, by_tp: outcomes }) {
  const frame = frameOf("scaling");
  const running = outcomes.filter((outcome) => outcome.output_tokens_per_s);
  const ticks = roundTicks(1.15 * Math.max(running.length ? 0 : 80, ...running.map((o) => o.output_tokens_per_s)));
  const column = (frame.right - frame.left) / outcomes.length;
  const x = (outcome) => frame.left + column * (outcomes.indexOf(outcome) + 0.5);
  const y = linear(0, ticks.at(-1), frame.bottom, frame.top);
  const ideal = (outcome) => y((running[0].output_tokens_per_s * outcome.tp) / running[0].tp);
  const chosen = outcomes.find((outcome) => outcome.tp === setup.tp);
  const height = frame.bottom - frame.top;
  const roomy = column > 44;

  draw(
    "scaling",
    frame,
    "GPUs",
    "Output tokens/s, over all GPUs",
    svg("rect", {
      class: "chosen",
      x: x(chosen) - column / 2,
      y: frame.top,
      width: column,
      height: height + 22,
      rx: 6,
    }),
    horizontalGrid(frame, running.length ? ticks : [0], y),
    outcomes.map((outcome) => text(x(outcome), frame.bottom + 16, "middle", String(outcome.tp))),
    // A nested drawing clips the ideal curve where it leaves the frame.
    svg(
      "svg",
      { y: frame.top, height },
      path(
        "guide",
        running.map((outcome) => [x(outcome), ideal(outcome) - frame.top]),
      ),
    ),
    path(
      "curve",
      running.map((outcome) => [x(outcome), y(outcome.output_tokens_per_s)]),
    ),
    outcomes.map((outcome) => {
      const style = tone(VERDICT_TONES[outcome.verdict]);
      const rate = outcome.output_tokens_per_s;
      if (!rate) {
        const transform = `translate(${x(outcome) + 4} ${frame.bottom - 10}) rotate(-90)`;
        return text(0, 0, "start", outcome.verdict, { class: "label", style, transform });
      }
      const share = percent(outcome.communication_share);
      const facts = `${counted(outcome.tp, "GPU")}, batch ${outcome.batch}: ${figure(rate)} tokens/s, all-reduce ${share}`;
      const shareY = Math.min(y(rate) + 20, frame.bottom - 3);
      return [
        svg("circle", { class: "mark", cx: x(outcome), cy: y(rate), r: 6, style }, svg("title", {}, facts)),
        roomy || outcome === chosen ? text(x(outcome), y(rate) - 11, "middle", figure(rate), { class: "label" }) : [],
        outcome.tp > 1 && shareY > y(rate) + 14
          ? text(x(outcome), shareY, "middle", share, { class: "label", style: tone("communication") })
          : [],
      ];
    }),
  );
  const verdicts = [...new Set(running.map((outcome) => outcome.verdict))];
  const shares = html("span", { style: "color: var(--communication)" }, "% in all-reduce");
  show(
    "scaling_key",
    verdicts.map((verdict) => swatch("span", verdict, VERDICT_TONES[verdict])),
    running.length > 1 ? html("span", { class: "swatch dashed" }, "linear") : [],
    running.some((outcome) => outcome.tp > 1) ? shares : [],
  );
}
