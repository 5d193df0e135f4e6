// Calls to the server. Each failure becomes an Error whose message gives the cause, and what to do.

export const access = { key: "" };

export class Locked extends Error {}

const GONE = "Check that olive-ext serve is still running, then try again.";

function explain(status, error) {
  if (status === 401) {
    const cause = access.key ? "That API key is wrong." : "This server needs its API key.";
    return new Locked(`${cause} Enter the one that the server was started with.`);
  }
  if (error?.code === "context_length_exceeded") {
    return new Error(`The conversation is too long for the model. Shorten your message, or start a new chat. (${error.message})`);
  }
  if (status === 413) return new Error("That is more than the server takes. Shorten your message, or start a new chat.");
  if (status === 429 || status === 503) return new Error(`The server cannot answer now. Try again in a moment. ${error?.message ?? ""}`);
  if (!error?.message) return new Error(`The server, or a proxy before it, failed with status ${status}. ${GONE}`);
  if (status === 404) return new Error(`${error.message} Reload the page to see what the server has now.`);
  return new Error(status < 500 ? error.message : `The server failed: ${error.message} Its log may say more.`);
}

function unlessStopped(error, message) {
  return error.name === "AbortError" ? error : new Error(`${message} ${GONE}`);
}

async function call(path, options = {}) {
  // A header holds bytes, and the server reads them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(access.key));
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} }).catch((error) => {
    throw unlessStopped(error, "The server cannot be reached.");
  });
  if (!reply.ok) throw explain(reply.status, (await reply.json().catch(() => null))?.error);
  return reply;
}

export async function chatModels(signal) {
  const { data } = await (await call("v1/models", { signal })).json();
  const names = data.filter((model) => model.task !== "embed").map((model) => model.id);
  if (!names.length) throw new Error("This server has only embedding models. To chat, start it with a chat model's folder too.");
  return names;
}

export async function markdown(text) {
  return (await call("markdown", { method: "POST", body: text })).text();
}

export async function* completion(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  const reply = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = "The connection was lost before the answer's end.";
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch((error) => {
      throw unlessStopped(error, lost);
    });
    if (done) throw new Error(`${lost} ${GONE}`);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw explain(500, event.error);
      yield event;
    }
  }
}
