// Waits for one call of a Node script, before Node loads that script. The script's arguments come first on stdin.
const { readSync, writeFileSync } = require("node:fs");

const LENGTH_DIGITS = 10;

function readExactly(length) {
  const bytes = Buffer.alloc(length);
  for (let filled = 0; filled < length; ) {
    filled += readSync(0, bytes, filled, length - filled) || process.exit(1);
  }
  return bytes.toString();
}

// A worker thread inherits the option that loads this file.
if (require("node:worker_threads").isMainThread) {
  const cwd = process.cwd();
  try {
    writeFileSync(`${__dirname}/warm_waiting`, "");
  } catch {
    // Node's permission model can refuse this. A call in a workspace then starts cold.
  }
  const words = readExactly(Number(readExactly(LENGTH_DIGITS))).split("\0");
  process.argv = process.argv.concat(words.slice(0, -1));
  // A workspace is at this path only now.
  process.chdir(cwd);
}
process.execArgv = process.execArgv.filter((word) => !word.endsWith(`=${__filename}`));
delete require.cache[__filename];
