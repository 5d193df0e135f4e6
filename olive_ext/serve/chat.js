// The page's controls, and its state, which the tab keeps across a reload.

import { Turn, changing, showAll } from "./chat_log.js";
import { Locked, access, chatModels, completion } from "./chat_server.js";

const element = (id) => document.getElementById(id);
const STORED = "olive-ext.chat";
const box = element("text");
let turns = [];
let cleared = [];
let model = "";
let running = null;

function report(text, failed = false) {
  changing(() => Object.assign(element("status"), { textContent: text, className: failed ? "error" : "" }));
}

function fail(error) {
  element("unlock").hidden = !(error instanceof Locked);
  if (error instanceof Locked) element("key").select();
  report(error.message, true);
}

function save() {
  try {
    sessionStorage.setItem(STORED, JSON.stringify({ turns, cleared, model, draft: box.value, key: access.key }));
    return true;
  } catch {
    report("The browser will not store this conversation, so a reload would lose it. Copy what you need.", true);
    return false;
  }
}

function restore() {
  try {
    const stored = JSON.parse(sessionStorage.getItem(STORED));
    if (stored) ({ turns, cleared, model, draft: box.value, key: access.key } = stored);
  } catch {
    // Storage is turned off, which `save` reports.
  }
}

/** A message that got no answer goes back into the box, before whatever has been typed since. */
function takeBack(turn) {
  if (!turn || turn.content || turn.reasoning) return false;
  [turns, cleared] = [turns, cleared].map((list) => list.filter((other) => other !== turn));
  box.value = [turn.question, box.value].filter(Boolean).join("\n\n");
  return true;
}

function showControls() {
  element("send").disabled = Boolean(running);
  element("stop").hidden = !running;
  element("undo").hidden = !cleared.length;
}

async function findModels() {
  const names = await chatModels(running?.signal);
  if (!names.includes(model)) model = names[0];
  element("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === model)));
  element("model").hidden = names.length === 1;
  element("name").hidden = names.length > 1;
  element("name").textContent = model;
  element("unlock").hidden = true;
}

async function connect() {
  await findModels().then(() => report(""), fail);
  if (!running) await showAll(turns);
}

async function answer(turn, shown) {
  const messages = turns.flatMap(({ question, content }) => [
    { role: "user", content: question },
    { role: "assistant", content },
  ]);
  await findModels(); // the server may have been started again, with others
  let started, cut;
  for await (const { choices, usage } of completion(model, messages.slice(0, -1), running.signal)) {
    const { delta = {}, finish_reason } = choices[0] ?? {};
    turn.content += delta.content ?? "";
    turn.reasoning += delta.reasoning_content ?? "";
    cut ||= finish_reason === "length";
    if (!started && (turn.content || turn.reasoning)) {
      started = performance.now();
      report("");
    }
    shown.update(true);
    if (usage && cut) {
      report("The answer was cut off at the model's length limit. Start a new chat to give it more room.", true);
    } else if (usage && started) {
      const rate = ((usage.completion_tokens - 1) * 1000) / Math.max(performance.now() - started, 1);
      report(`${usage.completion_tokens} tokens, ${rate.toFixed(1)} a second`);
    } else if (usage) {
      report("The model gave an empty answer. Try other words.", true);
    }
  }
}

async function ask(question) {
  const turn = { question, content: "", reasoning: "" };
  const shown = new Turn(turn);
  [turns, cleared, box.value, running] = [[...turns, turn], [], "", new AbortController()];
  showControls();
  report("Waiting for the model…");
  save();
  try {
    await answer(turn, shown);
  } catch (error) {
    if (error.name !== "AbortError") fail(error);
    else if (turns.includes(turn)) report("Stopped.");
  }
  if (takeBack(turn)) shown.remove();
  running = null;
  showControls();
  shown.update(false);
  save();
}

function replaceTurns(shown, kept, note) {
  [turns, cleared] = [shown, kept];
  running?.abort();
  showAll(turns);
  showControls();
  report(note);
  save();
  box.focus();
}

element("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!running && box.value.trim()) ask(box.value.replace(/^\s*\n/, "").trimEnd());
};
box.onkeydown = (event) => {
  // While an input method is composing, Enter chooses a word. A phone's keyboard has no other way to a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  element("ask").requestSubmit();
};
box.oninput = save;
element("stop").onclick = () => {
  running?.abort();
  box.focus();
};
element("clear").onclick = () => turns.length && replaceTurns([], turns, "This is a new chat.");
element("undo").onclick = () => replaceTurns(cleared, [], "");
element("model").onchange = () => {
  model = element("model").value;
  save();
};
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  access.key = element("key").value.trim();
  save();
  connect();
};
addEventListener("pagehide", save);
addEventListener("beforeunload", (event) => save() || !turns.length || event.preventDefault());

restore();
takeBack(turns.at(-1));
showControls();
connect();
