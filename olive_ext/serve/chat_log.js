// The conversation as it is shown. An answer grows in place, so that a selection and the scroll position stay.

import { markdown } from "./chat_server.js";

const log = document.getElementById("log");
const texts = new WeakMap();
let following = true;
let lastTop = 0;
let pressed = false;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function copyButton(what) {
  return make("button", { className: "copy", ariaLabel: `Copy ${what}` }, "Copy");
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page from another machine has no clipboard API, unless it came over HTTPS.
  const holder = document.body.appendChild(make("textarea", { value: text }));
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  if (!copied) throw new Error();
}

log.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  const code = target.closest("figure")?.querySelector("pre").textContent.replace(/\n$/, "");
  const copied = copy(code ?? texts.get(target.parentElement).content);
  target.textContent = await copied.then(() => "Copied", () => "Not allowed: select it instead");
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
log.addEventListener("pointerdown", () => (pressed = true));
for (const event of ["pointerup", "pointercancel"]) addEventListener(event, () => (pressed = false));

/** Makes the change, and follows the end only if the reader is there and selects nothing. */
export function changing(change) {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 2) following = true;
  else if (log.scrollTop < lastTop) following = false;
  change();
  const selection = getSelection();
  if (pressed || (!selection.isCollapsed && log.contains(selection.anchorNode))) following = false;
  if (following) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

/** Gives `shown` the children of `wanted`, and leaves alone what is the same in both. */
function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) {
      shown.append(child);
    } else if (old instanceof Text && child instanceof Text) {
      let same = child.data.startsWith(old.data) ? old.length : 0;
      while (same < old.length && old.data[same] === child.data[same]) same++;
      old.replaceData(same, old.length, child.data.slice(same));
    } else if (!old.cloneNode().isEqualNode(child.cloneNode())) {
      old.replaceWith(child);
    } else if (!old.matches(".copy")) {
      patch(old, child);
    }
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

async function rendered(text) {
  const template = make("template", { innerHTML: await markdown(text) });
  for (const link of template.content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const block of template.content.querySelectorAll("pre")) {
    const language = make("span", {}, block.firstChild.className.replace("language-", ""));
    const figure = make("figure", {}, make("figcaption", {}, language, copyButton("code")));
    block.replaceWith(figure);
    figure.append(block);
  }
  return template.content;
}

function plain(text) {
  return make("div", {}, make("p", { className: "plain" }, text));
}

export class Turn {
  #summary = make("summary");
  #reasoning = make("div", { className: "reasoning" });
  #details = make("details", { hidden: true }, this.#summary, this.#reasoning);
  #answer = make("div", { className: "answer" });
  #copy = copyButton("answer");
  #article = make("article", { className: "assistant" }, this.#details, this.#answer, this.#copy);
  #shown = "";
  #drawing = null;

  /** `turn` has the `question`, and the `content` and `reasoning` of its answer so far. */
  constructor(turn) {
    this.turn = turn;
    this.question = make("article", { className: "user" }, turn.question);
    texts.set(this.#article, turn);
    if (turn.content) patch(this.#answer, plain(turn.content));
    this.#copy.hidden = true;
    log.append(this.question, this.#article);
    log.scrollTop = log.scrollHeight;
  }

  async #draw() {
    while (this.#shown !== this.turn.content && this.#article.isConnected) {
      const text = this.turn.content;
      const started = performance.now();
      const wanted = await rendered(text).catch(() => plain(text));
      changing(() => patch(this.#answer, wanted));
      this.#shown = text;
      // The server renders it between tokens, so a long answer is drawn less often.
      const pause = Math.min(80 + 8 * (performance.now() - started), 1000);
      if (this.#article.ariaBusy === "true") await new Promise((resume) => setTimeout(resume, pause));
    }
  }

  /** Shows what has come. `busy` says that more will. */
  update(busy) {
    const { content, reasoning } = this.turn;
    changing(() => {
      this.#article.ariaBusy = String(busy);
      this.#copy.hidden = !content;
      this.#details.hidden = !reasoning;
      patch(this.#summary, make("div", {}, busy && !content ? "Thinking…" : "Reasoning"));
      patch(this.#reasoning, make("div", {}, reasoning));
    });
    return (this.#drawing ??= this.#draw().finally(() => (this.#drawing = null)));
  }

  remove() {
    this.question.remove();
    this.#article.remove();
  }
}

export async function showAll(turns) {
  log.replaceChildren();
  for (const shown of turns.map((turn) => new Turn(turn)).reverse()) await shown.update(false);
}
