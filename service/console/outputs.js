// What a run produced. All of it is untrusted: it is text, an image, or HTML in a sandboxed frame.

import { el } from "./dom.js";
import { empty, textBlock } from "./widgets.js";

// On top of the page's own policy, which the frame inherits.
const FRAME_HEAD = `<!doctype html>
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
  body { margin: 10px; font: 13px system-ui, sans-serif; }
  table { border: 0; border-collapse: collapse; }
  th, td { border: 0; border-bottom: 1px solid #ddd; padding: 3px 10px; text-align: right; }
</style>`;

// No policy stops <link rel=preconnect>, with which a snippet could signal to another host.
const rules = { createHTML: (html) => FRAME_HEAD + html.replace(/<(link|iframe)/gi, "<x-$1") };
const frames = globalThis.trustedTypes?.createPolicy("snippet-frame", rules) ?? rules;

/** Builds a section for each kind of output in a run's reply. */
export function outputsOf(reply) {
  const { stdout, stderr, result, error, outputs, vars, truncated } = reply;
  const failure = error && (error.traceback || `${error.type}: ${error.message}`);
  const parts = [
    stdout && part("stdout", textBlock(stdout)),
    stderr && part("stderr", textBlock(stderr, "stderr")),
    failure && !stderr.includes(failure) && part("error", textBlock(failure, "stderr")),
    outputs.map(richPart),
    // A final expression with a rich form is among the outputs already.
    result !== null &&
      outputs.every((bundle) => bundle["text/plain"] !== result) &&
      part("result", textBlock(result)),
    Object.keys(vars).length > 0 && part("vars", textBlock(JSON.stringify(vars, null, 2))),
    truncated && el("p", { class: "note" }, "Some of the output was cut at a limit."),
  ];
  return parts.flat().some(Boolean) ? parts : empty("It gave no output.");
}

function part(label, content) {
  return el("div", { class: "part", role: "group", "aria-label": label }, [
    el("h4", {}, label),
    content,
  ]);
}

function richPart(bundle) {
  const form = (type) => (typeof bundle?.[type] === "string" ? bundle[type] : null);
  const image = (src) => part("image", el("img", { src, alt: form("text/plain") ?? "A figure" }));
  for (const type of ["image/png", "image/jpeg"]) {
    if (form(type)) return image(`data:${type};base64,${form(type)}`);
  }
  // As an image, an SVG runs no script and loads nothing.
  if (form("image/svg+xml")) return image(svgUrl(form("image/svg+xml")));
  if (form("text/html")) return part("html", frame(form("text/html")));
  return part("display", textBlock(form("text/markdown") ?? form("text/plain") ?? ""));
}

/** Returns a data URL for an SVG, with the namespace that a notebook leaves out. */
function svgUrl(text) {
  const named = text.replace(/<svg(?![^>]*\sxmlns=)/, '<svg xmlns="http://www.w3.org/2000/svg"');
  return `data:image/svg+xml;charset=utf-8,${encodeURIComponent(named.toWellFormed())}`;
}

function frame(html) {
  const element = el("iframe", { sandbox: true, title: "HTML from the snippet" });
  element.srcdoc = frames.createHTML(html);
  return el("div", { class: "frame" }, element);
}
