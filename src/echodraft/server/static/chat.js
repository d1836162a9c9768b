// The conversation: sending, retrying, and keeping it in this browser.
import { chunksOf, modelName, thinksByDefault } from "./server.js";
import { Turn } from "./turn.js";

const ids = ["chat", "ask", "question", "send", "key", "system", "thinks", "colours", "notice"];
const [chat, form, question, send, key, system, thinks, colours, notice] = ids.map((id) => document.getElementById(id));
const STORED = `echodraft chat at ${location.pathname}`;
// On a network, the sizes of requests to render a growing answer would show what pacing hides.
const IS_LOCAL = ["localhost", "127.0.0.1", "[::1]"].includes(location.hostname);

let turns = [];
let wantsThinking = null; // until the switch is used, the server decides
let running = null; // the AbortController of the answer that is coming
let follows = true; // whether the view stays at the chat's end

function save() {
  const state = { turns, system: system.value, colours: colours.checked, wantsThinking };
  try {
    localStorage.setItem(STORED, JSON.stringify(state));
    notice.hidden = true;
  } catch {
    Object.assign(notice, { hidden: false, textContent: "This browser has no room to keep the chat across a reload." });
  }
}

function restore() {
  let state = {};
  try {
    state = JSON.parse(localStorage.getItem(STORED)) ?? {};
  } catch {} // storage is turned off
  system.value = state.system ?? "";
  colours.checked = state.colours ?? false;
  wantsThinking = state.wantsThinking ?? null;
  thinks.checked = wantsThinking ?? thinks.checked;
  turns = [];
  chat.replaceChildren();
  for (const saved of state.turns ?? []) addTurn(saved);
}

async function showModel() {
  const name = await modelName();
  document.getElementById("model").textContent = name ?? "needs a key";
  key.hidden &&= Boolean(name);
  const usual = name ? await thinksByDefault() : null;
  document.getElementById("thinking").hidden = usual === null;
  thinks.checked = wantsThinking ?? usual;
}

function addTurn(saved) {
  const turn = new Turn(saved);
  turn.part(".retry").addEventListener("click", () => {
    if (running) return;
    turns.pop().view.remove(); // only the last turn shows this button
    answer(turn.question);
  });
  turns.push(turn);
  chat.append(turn.view);
  follows = true;
  return turn;
}

async function stream(turn, body, signal) {
  let ending = null;
  for await (const chunk of chunksOf(body, signal)) {
    turn.add(chunk);
    if (IS_LOCAL && chunk.timings) turn.renderIfDue(); // under --pace there are no timings
    ending = chunk.choices[0].finish_reason;
  }
  if (!ending) throw new Error("The connection broke before the answer ended.");
  if (ending === "length") turn.part(".speed").append(" (cut short by the length limit)");
}

async function answer(text) {
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const messages = [...opening, ...turns.flatMap((turn) => turn.messages), { role: "user", content: text }];
  const turn = addTurn({ question: text });
  running = new AbortController();
  send.textContent = "Stop";
  turn.view.ariaBusy = true;
  try {
    await stream(turn, { messages, enable_thinking: wantsThinking }, running.signal);
  } catch (error) {
    if (error.name !== "AbortError") turn.fail(error.message);
  }
  await turn.render();
  turn.view.ariaBusy = false;
  send.textContent = "Send";
  running = null;
  save();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = question.value;
  if (!text.trim()) return;
  question.value = "";
  answer(text);
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

document.getElementById("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  chat.replaceChildren();
  save();
});

thinks.addEventListener("change", () => {
  wantsThinking = thinks.checked;
  save();
});
system.addEventListener("input", save);
colours.addEventListener("change", save);
key.addEventListener("change", showModel);
addEventListener("pagehide", () => running && save());
// Another tab has changed the chat. Without this, the next save here would undo that.
addEventListener("storage", (event) => event.key === STORED && !running && restore());

// Scrolling up lets go of the end, and reaching it takes hold again.
let lastTop = 0;
chat.addEventListener("scroll", () => {
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  if (atEnd || chat.scrollTop < lastTop) follows = atEnd;
  lastTop = chat.scrollTop;
});
new MutationObserver(() => {
  if (follows) chat.scrollTop = chat.scrollHeight;
}).observe(chat, { childList: true, subtree: true });

restore();
showModel();
