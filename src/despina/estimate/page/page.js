// The answer.
let latest = null;

function showFigures({ setup, timing, output_tokens_per_s: rate, largest_batch, largest_context }) {
  const speeds = timing
    ? [
        [
          "Output tokens/s",
          figure(rate),
          setup.tp > 1 ? `${figure(rate / setup.tp)} for each GPU` : "prefill included",
        ],
        [
          "First token",
          duration(timing.first_token_s),
          setup.batch > 1 ? `${duration(timing.first_token_alone_s)} for one alone` : "",
        ],
        ["Each token", duration(timing.per_token_s), `${figure(1 / timing.per_token_s)} a second`],
      ]
    : ["Output tokens/s", "First token", "Each token"].map((name) => [name, "–", ""]);
  const context = largest_context === setup.model.max_context ? "the model's limit" : "tokens, at this batch";
  const limits = [
    ["Largest batch", rounded(largest_batch, 0), "at these lengths"],
    ["Largest context", rounded(largest_context, 0), context],
  ];
  const tile = ([name, value, remark]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, html("b", {}, value), html("small", {}, remark)));
  show("figures", [...speeds, ...limits].map(tile));
}

function showParts(name, parts, whole, written) {
  const present = parts.filter(([, amount]) => amount);
  const width = (amount) => `width: ${(100 * amount) / whole}%`;
  show(
    `${name}_bar`,
    present.map(([title, amount, colour]) => html("i", { title, style: tone(colour) + width(amount) })),
  );
  show(
    `${name}_key`,
    present.map(([title, amount, colour, remark = ""]) => [
      swatch("dt", title, colour),
      html("dd", {}, html("small", {}, remark)),
      html("dd", {}, written(amount)),
    ]),
  );
}

function showMemory({ setup, memory }) {
  const parts = [
    ["Weights", memory.weights, "weights", setup.precision.bits % 4 ? "scales included" : ""],
    ["KV cache", memory.kv_cache, "cache", `${size(memory.kv_cache / setup.batch)} for each request`],
    ["Activations", memory.activations, "activations"],
    ["Reserved", memory.reserved, "reserved"],
  ];
  show("memory_total", `${size(memory.total)} of ${size(memory.capacity)}${setup.tp > 1 ? " on each GPU" : ""}`);
  showParts("memory", parts, Math.max(memory.total, memory.capacity), size);
  if (memory.total > memory.capacity) {
    const left = `left: ${(100 * memory.capacity) / memory.total}%`;
    byId("memory_bar").append(html("b", { style: left, title: "More than the GPU has" }));
  }
}

function showTime({ setup, timing }) {
  show("time_total", timing ? `${duration(timing.total_s)} for ${counted(setup.batch, "request")}` : "");
  if (!timing) {
    show("time_bar");
    show("time_key", html("dt", { class: "empty" }, "It does not fit, so nothing runs."));
    return;
  }
  const parts = [
    ["Prefill", timing.prefill_share, "prefill", formulas.phase_line(timing.prefill)],
    ["Decode", timing.decode_share, "decode", formulas.phase_line(timing.decode)],
    ["All-reduce", timing.communication_share, "communication", formulas.all_reduce_line(setup, timing)],
  ];
  showParts("time", parts, 1, percent);
}

function showPrecisions({ setup, by_precision: outcomes }) {
  const best = Math.max(...outcomes.map((outcome) => outcome.output_tokens_per_s));
  const cell = (words) => html("td", {}, words);
  show(
    "precision_remark",
    setup.tp > 1 ? "the all-reduce stays in 16 bits, so its share grows as the rest gets faster" : "",
  );
  show(
    "precisions",
    outcomes.map((outcome) => {
      const rate = outcome.output_tokens_per_s;
      const meter = html("i", {
        style: `${tone(VERDICT_TONES[outcome.verdict])} width: ${(100 * rate) / (best || 1)}%`,
      });
      return html(
        "tr",
        outcome.precision === setup.precision.name ? { class: "chosen" } : {},
        cell(choices.precisions[outcome.precision].label),
        cell(size(outcome.weights)),
        rate
          ? [rounded(outcome.batch, 0), setup.tp > 1 ? percent(outcome.communication_share) : "–", figure(rate)].map(
              cell,
            )
          : html("td", { colspan: 3, class: "short" }, outcome.verdict),
        html("td", { class: "meter" }, meter),
      );
    }),
  );
}

// The command that gives the same answer. A model from a file goes by a placeholder, since its name is not its path.
function commandFor(setup) {
  const { gpu, model } = setup;
  const hasName = gpu.name === "local" || choices.gpus.includes(gpus.get(asked.gpu));
  const figures = hasName
    ? {}
    : {
        gpu: "custom",
        vram: gpu.memory_gib,
        bandwidth: gpu.gb_per_s,
        tflops: gpu.tflops.bf16,
        "fp8-tflops": gpu.tflops.fp8,
        "fp4-tflops": gpu.tflops.fp4,
        link: gpu.link.hop_s < gpu.pcie.hop_s && "nvlink",
        "link-bandwidth": gpu.link.gb_per_s,
      };
  const options = {
    gpu: gpu.name,
    link: { pcie: "pcie", supposed: "nvlink" }[asked.link],
    "link-bandwidth": asked.link === "supposed" && gpu.link.gb_per_s,
    ...figures,
    precision: setup.precision.name,
    "kv-precision": !setup.cache_follows_weights && setup.kv_precision.name,
    "other-precision": setup.other_precision.name !== "bf16" && setup.other_precision.name,
    tp: setup.tp,
    "all-reduce": setup.all_reduce !== "auto" && setup.all_reduce,
    batch: setup.fill_memory ? "max" : setup.batch,
    "input-len": setup.input_len,
    "output-len": setup.output_len,
  };
  const isPreset = choices.models.includes(model);
  const given = Object.entries(options).filter(([, value]) => value);
  return [`despina estimate ${isPreset ? model.name : "MODEL"}`, ...given.map(([name, value]) => `--${name} ${value}`)];
}

function showAnswer(result) {
  const { setup } = result;
  latest = result;
  byId("results").hidden = false;
  const title = `${setup.model.name} on ${setup.tp > 1 ? `${setup.tp} × ` : ""}${setup.gpu.label}`;
  document.title = `${title} · Despina estimate`;
  show("title", title);
  show("subtitle", `${formulas.model_line(setup)}. ${formulas.work_line(setup)}.`);
  show("verdict", result.verdict);
  byId("verdict").style.cssText = tone(VERDICT_TONES[result.verdict]);
  show("summary", result.summary);
  for (const list of ["advice", "notes"])
    show(
      list,
      result[list].map((sentence) => html("li", {}, sentence)),
    );
  byId("advice_card").hidden = !result.advice.length;
  byId("notes").hidden = !result.notes.length;
  show(
    "command",
    commandFor(setup).map((words, index) => [index ? " " : "", html("span", {}, words)]),
  );
  for (const part of [showFigures, showMemory, showTime, showPrecisions, drawRoofline, drawScaling]) part(result);
}
