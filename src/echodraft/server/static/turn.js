// A question and its answer, on the page.
// What a user or the model wrote goes in as text nodes. The only markup is what the server makes of the Markdown.
import { htmlOf } from "./server.js";

const LEAST_PAUSE_MS = 200;
const PAUSE_TO_WORK = 20; // rendering takes the server's time from the model, so a long answer is rendered less often

function element(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

function copyWith(button, textOf) {
  button.addEventListener("click", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(textOf());
    } else {
      // A page that another machine serves over HTTP has no clipboard object.
      const field = document.body.appendChild(element("textarea", { value: textOf() }));
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

export class Turn {
  #nextRendering = 0;
  #rendering = Promise.resolve();

  // `saved` is the question, and as much of the rest as `toJSON` gives.
  constructor({ question, reasoning = [], content = [], html = null, speed = "", error = "" }) {
    this.view = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.part(".user").textContent = this.question = question;
    for (const [source, text] of reasoning) this.#addRun(".reasoning", source, text);
    for (const [source, text] of content) this.#addRun(".content", source, text);
    this.#showHtml(html);
    this.part(".speed").textContent = speed;
    this.fail(error);
    copyWith(this.part(".copy"), () => this.text(".content"));
  }

  part(selector) {
    return this.view.querySelector(selector);
  }

  text(selector) {
    return this.part(selector).textContent;
  }

  // One that failed is left out of what the model is shown.
  get messages() {
    if (this.text(".error")) return [];
    const answer = { role: "assistant", content: this.text(".content"), reasoning_content: this.text(".reasoning") || null };
    return [{ role: "user", content: this.question }, answer];
  }

  toJSON() {
    const runs = (selector) => [...this.part(selector).children].map((run) => [run.className, run.textContent]);
    const [reasoning, content] = [runs(".reasoning"), runs(".content")];
    const [speed, error] = [this.text(".speed"), this.text(".error")];
    return { question: this.question, reasoning, content, html: this.html, speed, error };
  }

  // Reasoning is open while it is written, and closes when the answer begins.
  add({ choices, sources = [], timings }) {
    const { reasoning_content: reasoning, content } = choices[0].delta;
    if (reasoning && !this.text(".reasoning")) this.part("details").open = true;
    if (content && !this.text(".content")) this.part("details").open = false;
    this.#addText(".reasoning", reasoning ?? "", sources);
    this.#addText(".content", content ?? "", sources);
    if (content && this.html) this.#tail().append(content); // as plain text, until the next rendering
    if (timings) {
      const { predicted_n: tokens, predicted_per_second: speed, draft_n_accepted: guessed } = timings;
      this.part(".speed").textContent = `${speed.toFixed(1)} tokens/s, ${tokens} tokens, ${guessed} guessed`;
    }
  }

  fail(message) {
    Object.assign(this.part(".error"), { hidden: !message, textContent: message });
  }

  // Renderings run one after another, so that an older one cannot replace a newer.
  render() {
    this.#nextRendering = Infinity;
    this.#rendering = this.#rendering.then(async () => {
      const started = performance.now();
      const text = this.text(".content");
      this.#showHtml(await htmlOf(text));
      if (this.html) this.#tail().append(this.text(".content").slice(text.length));
      const now = performance.now();
      this.#nextRendering = now + Math.max(LEAST_PAUSE_MS, PAUSE_TO_WORK * (now - started));
    });
    return this.#rendering;
  }

  renderIfDue() {
    if (this.text(".content") && performance.now() >= this.#nextRendering) this.render();
  }

  // With no HTML, the plain text shows.
  #showHtml(html) {
    this.html = html;
    const markdown = this.part(".markdown");
    markdown.innerHTML = html ?? "";
    this.view.classList.toggle("rendered", Boolean(html));
    for (const link of markdown.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    for (const code of markdown.querySelectorAll("pre > code")) {
      const button = element("button", { type: "button", textContent: "Copy", ariaLabel: "Copy the code" });
      copyWith(button, () => code.textContent);
      code.before(button);
    }
  }

  // Returns the innermost block that the answer ends in.
  #tail() {
    let block = this.part(".markdown");
    while (block.lastElementChild?.matches("p, ul, ol, li, blockquote, pre, pre > code, h1, h2, h3, h4")) {
      block = block.lastElementChild;
    }
    return block;
  }

  // `sources` has a count of characters and a source for each token. It is used up.
  #addText(selector, text, sources) {
    const characters = [...text];
    while (characters.length) {
      const [count, source] = sources.shift() ?? [characters.length, "model"];
      this.#addRun(selector, source, characters.splice(0, count).join(""));
    }
  }

  #addRun(selector, source, text) {
    const parent = this.part(selector);
    if (parent.lastChild?.className !== source) parent.append(element("span", { className: source }));
    parent.lastChild.append(text);
    if (selector === ".reasoning") this.part("details").hidden = false;
  }
}
