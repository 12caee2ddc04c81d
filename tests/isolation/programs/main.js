const { execFileSync } = require("node:child_process");
const { once } = require("node:events");
const http = require("node:http");
const { Worker } = require("node:worker_threads");

(async () => {
  // V8 reserves gigabytes of address space around each WebAssembly memory.
  await WebAssembly.instantiate(new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0]));
  console.log("wasm", new WebAssembly.Memory({ initial: 1 }).buffer.byteLength);
  console.log("child", execFileSync("echo", ["hi"]).toString().trim());

  const worker = new Worker("require('node:worker_threads').parentPort.postMessage(42)", { eval: true });
  console.log("worker", ...(await once(worker, "message")));

  // The rest takes namespaces.
  if (!process.argv[2]) return;
  const server = http.createServer((_, response) => response.end("ok")).listen(0, "127.0.0.1");
  await once(server, "listening");
  const [response] = await once(http.get({ host: "127.0.0.1", port: server.address().port, agent: false }), "response");
  console.log("http", (await once(response, "data")).toString());
  server.close();
})();
