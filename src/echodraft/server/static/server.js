// The page's calls to the server.

function call(route, body, signal) {
  const key = document.getElementById("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(route, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
}

// Returns null if the server refuses, or is gone.
async function ask(route, body) {
  const response = await call(route, body).catch(() => null);
  return response?.ok ? response.json() : null;
}

export async function modelName() {
  return (await ask("v1/models"))?.data[0].id;
}

export async function htmlOf(text) {
  return (await ask("markdown", { text }))?.html;
}

// Tells whether the model thinks unless it is told not to. Returns null for one that never does.
export async function thinksByDefault() {
  const messages = [{ role: "user", content: "Hi" }];
  const promptWith = async (thinks) => (await ask("apply-template", { messages, enable_thinking: thinks }))?.prompt ?? "";
  const [usual, on, off] = await Promise.all([null, true, false].map(promptWith));
  if (on === off) return /think/i.test(on) ? true : null;
  return usual !== off;
}

// EventSource can neither post nor send a key. This server puts each chunk on one line.
export async function* chunksOf(body, signal) {
  const notes = { stream: true, return_sources: true, timings_per_token: true };
  const response = await call("v1/chat/completions", { ...body, ...notes }, signal);
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
