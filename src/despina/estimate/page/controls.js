// The controls and the address. Both show `asked`, and so does the answer; nothing else holds a choice.
const AMOUNTS = ["batch", "input_len", "output_len"];
const LONGEST_NAME_IN_A_LIST = 26;
const { opening } = choices;
const sameRecord = (a, b) => JSON.stringify(a) === JSON.stringify(b);

// A user's own model or GPU may have the name of a built-in one.
const keyed = (own, builtIn) =>
  new Map([...own.map((one) => [`own:${one.name}`, one]), ...builtIn.map((one) => [one.name, one])]);
const models = keyed(choices.own_models, choices.models);
const gpus = keyed(choices.own_gpus, choices.gpus);

// Its own link, and those that advice may suggest or a machine may have in its place.
function linksOf(gpu) {
  const builtIn = gpus.get(gpu.name);
  const hasNvlink = builtIn && !sameRecord(builtIn.link, builtIn.pcie);
  const links = new Map([["own", gpu.link]]);
  if (hasNvlink && sameRecord(gpu.link, gpu.pcie)) links.set("nvlink", builtIn.link);
  if (!sameRecord(gpu.link, gpu.pcie)) links.set("pcie", gpu.pcie);
  if (!hasNvlink && gpu.per_node > 1) links.set("supposed", choices.supposed_link);
  return links;
}

// The keys and labels of each list. The model and the GPU come first, since other lists depend on them.
const labelled = (names) => names.map((name) => [name, choices.precisions[name].label]);
const OPTIONS = {
  model: () => [...models].map(([key, model]) => [key, model.name]),
  gpu: () => [...gpus].map(([key, gpu]) => [key, `${gpu.label}, ${rounded(gpu.memory_gib, 0)} GiB`]),
  precision: () => labelled(Object.keys(choices.precisions)),
  other_precision: () => labelled(Object.keys(choices.precisions)),
  kv_precision: ({ model, precision }) => [
    ["auto", `Auto (${formulas.usual_cache(models.get(model), choices.precisions[precision]).label})`],
    ...labelled(choices.kv_precisions),
  ],
  link: ({ gpu }) => [...linksOf(gpus.get(gpu))].map(([key, link]) => [key, link.label]),
  all_reduce: () => Object.entries({ auto: "The faster", ring: "Ring", tree: "Tree" }),
  tp: ({ model }) =>
    formulas.possible_tps(models.get(model), Math.max(choices.max_gpus, opening.tp)).map((tp) => [`${tp}`, `${tp}`]),
};

const openingGpu = choices.own_gpus.length ? `own:${opening.gpu.name}` : opening.gpu.name;
const OPENING = {
  model: choices.own_models.length ? `own:${opening.model.name}` : opening.model.name,
  gpu: openingGpu,
  precision: opening.precision.name,
  other_precision: opening.other_precision.name,
  kv_precision: opening.cache_follows_weights ? "auto" : opening.kv_precision.name,
  link: sameRecord(opening.gpu.link, gpus.get(openingGpu).link) ? "own" : "pcie",
  all_reduce: opening.all_reduce,
  tp: `${opening.tp}`,
  fill_memory: `${opening.fill_memory}`,
  ...Object.fromEntries(AMOUNTS.map((amount) => [amount, `${opening[amount]}`])),
};
let asked = OPENING;
let lastEdited = null;

// As `counts.py` does. NaN if it is not a count.
function readCount(words) {
  const found = words.trim().match(`^${choices.counts.pattern}$`);
  const count = found ? Number(found[1].replace(/[, _]/g, "")) * choices.counts.units[found[2].toLowerCase()] : NaN;
  return Number.isInteger(count) ? count : NaN;
}

function problemWith(amount) {
  if (amount === "batch" && asked.fill_memory === "true") return "";
  const count = readCount(asked[amount]);
  return Number.isNaN(count) ? choices.counts.hint : formulas.problem({ ...opening, [amount]: count });
}

function askedSetup() {
  const [model, gpu, precision] = [models.get(asked.model), gpus.get(asked.gpu), choices.precisions[asked.precision]];
  const cache_follows_weights = asked.kv_precision === "auto";
  const fill_memory = asked.fill_memory === "true";
  return {
    model,
    gpu: { ...gpu, link: linksOf(gpu).get(asked.link) },
    precision,
    kv_precision: cache_follows_weights ? formulas.usual_cache(model, precision) : choices.precisions[asked.kv_precision],
    cache_follows_weights,
    other_precision: choices.precisions[asked.other_precision],
    tp: Number(asked.tp),
    batch: fill_memory ? 1 : readCount(asked.batch),
    fill_memory,
    input_len: readCount(asked.input_len),
    output_len: readCount(asked.output_len),
    all_reduce: asked.all_reduce,
    efficiency: opening.efficiency,
  };
}

// Elements are kept where they can be, so that the one in use keeps its focus and its caret.
function showList(id, options) {
  const element = byId(id);
  const radio = ([key]) => html("label", {}, html("input", { type: "radio", name: id, value: key }), key);
  const option = ([key, label]) => html("option", { value: key }, label);
  if (element.dataset.options !== JSON.stringify(options)) show(id, options.map(id === "tp" ? radio : option));
  element.dataset.options = JSON.stringify(options);
  if (id !== "tp") element.value = asked[id];
  for (const input of element.querySelectorAll("input")) input.checked = input.value === asked[id];
}

function showAmount(amount, settled) {
  const isFilled = amount === "batch" && asked.fill_memory === "true";
  const words = isFilled ? `${settled?.batch ?? ""}` : asked[amount];
  const [field, problem, count] = [byId(amount), problemWith(amount), readCount(words)];
  if (field.value !== words) field.value = words;
  field.disabled = isFilled;
  field.setAttribute("aria-invalid", Boolean(problem));
  show(`${amount}_remark`, problem || (/[km]/i.test(words) ? `That is ${rounded(count, 0)}.` : ""));
  if (count > 0) byId(`${amount}_slider`).value = Math.round(Math.log2(count));
}

function update() {
  const isValid = !AMOUNTS.some(problemWith);
  const result = isValid ? formulas.answer(askedSetup()) : null;
  for (const [id, options] of Object.entries(OPTIONS)) showList(id, options(asked));
  for (const amount of AMOUNTS) showAmount(amount, result?.setup);
  byId("fill_memory").checked = asked.fill_memory === "true";
  // A closed list cannot wrap its text.
  for (const [id, name] of [
    ["model", models.get(asked.model).name],
    ["gpu", gpus.get(asked.gpu).label],
  ])
    show(`${id}_in_full`, name.length > LONGEST_NAME_IN_A_LIST ? name : "");
  byId("problem").hidden = isValid;
  if (result) showAnswer(result);
}

// Takes up a setup, and says what it had to change to do so.
function ask(wanted, changes = []) {
  asked = { ...wanted };
  for (const [id, options] of Object.entries(OPTIONS)) {
    const labels = new Map(options(asked));
    if (labels.has(asked[id])) continue;
    const keys = [...labels.keys()];
    const fewer = id === "tp" && keys.findLast((tp) => Number(tp) <= Number(asked.tp));
    asked[id] = fewer || (id !== "link" && labels.has(OPENING[id]) ? OPENING[id] : keys[0]);
    const now = labels.get(asked[id]);
    if (id === "tp") changes.push(`The number of GPUs is now ${now}, since this model does not split over ${wanted.tp}.`);
    else if (id === "link") changes.push(`The link is now ${now}, this GPU's own.`);
    else changes.push(`This page does not offer "${wanted[id]}", so it shows ${now}.`);
  }
  show("changes", changes.join(" "));
  update();
}

function onInput({ target }) {
  const id = (target.name || target.id).replace("_slider", "");
  const value = { range: 2 ** target.value, checkbox: target.checked }[target.type] ?? target.value;
  const wanted = { ...asked, [id]: `${value}` };
  const changes = [];
  if (target.id === "batch_slider") wanted.fill_memory = "false";
  if (id === "model") {
    wanted.precision = models.get(wanted.model).precision;
    const [before, now] = [asked, wanted].map(({ precision }) => choices.precisions[precision].label);
    if (before !== now) changes.push(`The weights are now ${now}, this model's own, and no longer ${before}.`);
  }
  ask(wanted, changes);
  // Typing a number, or dragging a slider, is one step for Back.
  const continues = AMOUNTS.includes(id) && target === lastEdited;
  history[continues ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(asked)}`);
  lastEdited = target;
}

function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  // An address that names only a model gets that model's own precision.
  const usual = { ...OPENING, precision: models.get(given.get("model"))?.precision ?? OPENING.precision };
  lastEdited = null;
  ask(Object.fromEntries(Object.keys(usual).map((id) => [id, given.get(id) ?? usual[id]])));
}

byId("controls").addEventListener("input", onInput);
byId("controls").addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", followAddress);
addEventListener("resize", () => latest && showAnswer(latest));
followAddress();
