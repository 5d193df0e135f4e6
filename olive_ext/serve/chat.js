const element = (id) => document.getElementById(id);
let messages = [];
let running = null;

function report(text, failed = false) {
  element("status").textContent = text;
  element("status").className = failed ? "error" : "";
}

async function call(path, options = {}) {
  const key = element("key").value;
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  element("unlock").hidden = reply.status !== 401;
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

async function showName() {
  try {
    element("name").textContent = (await (await call("v1/models")).json()).data[0].id;
    report("");
  } catch (error) {
    report(element("unlock").hidden ? error.message : "This server needs its API key.", true);
  }
}

function bubble(role, text) {
  const shown = Object.assign(document.createElement("p"), { className: role, textContent: text });
  element("log").append(shown);
  return shown;
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

async function ask(content) {
  const history = messages;
  const question = bubble("user", content);
  const answer = bubble("assistant", "");
  const body = {
    messages: [...history, { role: "user", content }],
    temperature: 0.7,
    top_p: 0.9,
    stream: true,
    stream_options: { include_usage: true },
  };
  running = new AbortController();
  element("send").textContent = "Stop";
  report("");
  let started, cut;
  try {
    const reply = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const { error, choices, usage } of events(reply)) {
      if (error) throw new Error(error.message);
      answer.textContent += choices[0]?.delta.content ?? "";
      cut ||= choices[0]?.finish_reason === "length";
      if (answer.textContent) started ??= performance.now();
      element("log").scrollTop = element("log").scrollHeight;
      if (usage) {
        const rate = ((usage.completion_tokens - 1) * 1000) / Math.max(performance.now() - started, 1) || 0;
        report(`${usage.completion_tokens} tokens, ${rate.toFixed(1)} a second${cut ? "; the context is full" : ""}`);
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") report(error.message, true);
  }
  if (answer.textContent) {
    history.push({ role: "user", content }, { role: "assistant", content: answer.textContent });
  } else {
    question.remove();
    answer.remove();
    element("text").value ||= content;
  }
  running = null;
  element("send").textContent = "Send";
}

element("ask").onsubmit = (event) => {
  event.preventDefault();
  const content = element("text").value.trim();
  if (running) return running.abort();
  if (!content) return;
  element("text").value = "";
  ask(content);
};
element("text").onkeydown = (event) => {
  // While an input method is composing, Enter chooses a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) element("ask").requestSubmit();
};
element("clear").onclick = () => {
  running?.abort();
  messages = [];
  element("log").replaceChildren();
  report("");
};
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  showName();
};
showName();
