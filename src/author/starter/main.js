// Reads one JSON document from stdin, and prints one. Logs go to stderr.

const { text } = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
const words = text.split(/\s+/).filter(Boolean);

if (words.length === 0) {
  console.log(JSON.stringify({ error: { code: "NO_WORDS", message: "the text is empty" } }));
  process.exitCode = 1;
} else {
  console.log(JSON.stringify({ words: words.length }));
}
