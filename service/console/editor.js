// A text area with line numbers, which can point at a fault. Tab leaves it, as it does any field.

import { el } from "./dom.js";

export class Editor {
  constructor(label, { onSubmit, onInput = () => {} }) {
    this.area = el("textarea", {
      "aria-label": label,
      wrap: "off",
      spellcheck: "false",
      autocapitalize: "off",
      autocomplete: "off",
      onscroll: () => this.#syncScroll(),
      oninput: () => {
        this.#changed();
        onInput();
      },
      onkeydown: (event) => {
        if (event.key !== "Enter" || event.isComposing) return;
        if (event.ctrlKey || event.metaKey) {
          event.preventDefault();
          onSubmit();
        } else if (this.#breakLine()) event.preventDefault();
      },
    });
    this.numbers = el("div", { class: "numbers" });
    this.mark = el("div", { class: "faulty-line", hidden: true });
    this.backdrop = el("div", { class: "backdrop", "aria-hidden": "true" }, this.numbers, this.mark);
    this.element = el("div", { class: "editor" }, this.backdrop, this.area);
    this.#changed();
  }

  get text() {
    return this.area.value;
  }

  set text(text) {
    if (text !== this.text) this.area.value = text;
    this.#changed();
  }

  /** Marks the line and puts the caret there. Both count from 1, and a column in code points. */
  pointAt(line, column) {
    const lines = this.text.split("\n");
    const index = Math.min(line, lines.length) - 1;
    const start = lines.slice(0, index).reduce((sum, each) => sum + each.length + 1, 0);
    const caret = start + [...lines[index]].slice(0, (column ?? 1) - 1).join("").length;
    const height = parseFloat(getComputedStyle(this.area).lineHeight);
    this.mark.textContent = index + 1;
    this.mark.style.top = `${index}lh`;
    this.mark.hidden = false;
    this.area.setAttribute("aria-invalid", "true");
    this.area.setSelectionRange(caret, caret);
    this.area.focus();
    this.area.scrollTop = index * height - this.area.clientHeight / 2;
    this.#syncScroll();
  }

  #changed() {
    const lines = this.text.split("\n").length;
    if (lines !== this.lines) {
      this.numbers.textContent = Array.from({ length: lines }, (_, at) => at + 1).join("\n");
    }
    this.lines = lines;
    this.mark.hidden = true;
    this.area.removeAttribute("aria-invalid");
  }

  #syncScroll() {
    this.backdrop.style.translate = `0 ${-this.area.scrollTop}px`;
  }

  /** Starts a new line at the same indent. Only `execCommand` keeps the undo history. */
  #breakLine() {
    const before = this.text.slice(0, this.area.selectionStart);
    const [indent] = before.slice(before.lastIndexOf("\n") + 1).match(/^[ \t]*/);
    return indent !== "" && document.execCommand("insertText", false, `\n${indent}`);
  }
}
