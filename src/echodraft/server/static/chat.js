// Whatever a user or the model wrote goes into the page as text nodes, never as markup.
const [chat, form, question, send, key] = ["chat", "ask", "question", "send", "key"].map((id) => document.getElementById(id));
let messages = [];
let running = null; // the AbortController of the answer that is coming

function call(route, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.value.trim()) headers.Authorization = `Bearer ${key.value.trim()}`;
  return fetch(route, { ...options, headers });
}

async function showModel() {
  const response = await call("v1/models");
  document.getElementById("model").textContent = response.ok ? (await response.json()).data[0].id : "needs a key";
}

// EventSource can neither post nor send a key. This server puts each chunk on one line.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

// `runs` has a count of characters and a source for each token. It is used up.
function append(element, text, runs) {
  for (const characters = [...text]; characters.length; ) {
    const [count, source] = runs.shift() ?? [characters.length, "model"];
    if (element.lastChild?.className !== source) element.append(Object.assign(document.createElement("span"), { className: source }));
    element.lastChild.append(characters.splice(0, count).join(""));
  }
}

async function answer(asked, article, signal) {
  const part = (selector) => article.querySelector(selector);
  const body = { messages: asked, stream: true, return_sources: true, timings_per_token: true };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  let ending = null;
  for await (const { error, choices, sources = [], timings } of chunksOf(response)) {
    if (error) throw new Error(error.message);
    const { reasoning_content: reasoning, content } = choices[0].delta;
    const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
    ending = choices[0].finish_reason;
    if (reasoning) part("details").hidden = false;
    append(part(".reasoning"), reasoning ?? "", sources);
    append(part(".content"), content ?? "", sources);
    if (timings) {
      const { predicted_n: tokens, predicted_per_second: speed, draft_n_accepted: guessed } = timings;
      part("footer").textContent = `${speed.toFixed(1)} tokens/s, ${tokens} tokens, ${guessed} guessed`;
    }
    if (atEnd) chat.scrollTop = chat.scrollHeight;
  }
  if (!ending) throw new Error("The connection broke before the answer ended.");
  if (ending === "length") part("footer").append(" (cut short by the length limit)");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = question.value;
  if (!text.trim()) return;
  const history = messages;
  const article = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  chat.append(Object.assign(document.createElement("article"), { className: "user", textContent: text }), article);
  chat.scrollTop = chat.scrollHeight;
  [question.value, send.textContent, running] = ["", "Stop", new AbortController()];
  const asked = { role: "user", content: text };
  try {
    await answer([...history, asked], article, running.signal).catch((error) => {
      if (error.name !== "AbortError") throw error;
    });
    const [content, reasoning] = [".content", ".reasoning"].map((part) => article.querySelector(part).textContent);
    history.push(asked, { role: "assistant", content, reasoning_content: reasoning || null });
  } catch (error) {
    Object.assign(article.querySelector(".error"), { hidden: false, textContent: error.message });
    question.value ||= text; // so that it can be sent again
  }
  [send.textContent, running] = ["Send", null];
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

document.getElementById("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  chat.replaceChildren();
});

key.addEventListener("change", showModel);
showModel();
