// File inputs and downloads.

import { h } from "../lib/dom.js";

const SUPPORTED_FORMATS = "CSV, TSV, xlsx, Parquet, Feather, JSON or JSON Lines";
const OBJECT_URL_LIFETIME_MS = 60_000;

export function createFileInput(onFile) {
  const handleChange = () => {
    const [file] = input.files;
    input.value = ""; // so that selecting the same file again fires another change event
    if (file) onFile(file);
  };
  const input = h("input.visually-hidden", { type: "file", onchange: handleChange });
  return input;
}

export function createDropZone(prompt, onFile, initialFile) {
  const [title, hint] = [h("strong", prompt), h("small", SUPPORTED_FORMATS)];
  const showFile = (file) => {
    title.textContent = file.name;
    hint.textContent = "Drop or choose another file to replace it";
    element.classList.add("has-file");
  };
  const selectFile = (file) => {
    showFile(file);
    onFile(file);
  };
  const setDragOver = (isDragOver) => element.classList.toggle("drag-over", isDragOver);
  const listeners = {
    ondragover: () => setDragOver(true),
    ondragleave: () => setDragOver(false),
    ondrop({ dataTransfer }) {
      setDragOver(false);
      if (dataTransfer.files.length) selectFile(dataTransfer.files[0]);
    },
  };
  const element = h("label.drop-zone", listeners, createFileInput(selectFile), title, hint);
  if (initialFile) showFile(initialFile);
  return element;
}

export function downloadBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
