import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { sample, setting } from "./support.js";

const send = await sample("send");

// Sends to a server that gives these answers in turn, and then 200.
async function against(answers, options, init = {}) {
  const keys = [];
  const server = createServer((request, response) => {
    const answer = answers[keys.push(request.headers["idempotency-key"]) - 1] ?? [200];
    if (answer === "hang up") request.socket.destroy();
    else if (answer !== "silence") response.writeHead(answer[0], answer[1]).end(answer[2]);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const result = await send(`http://127.0.0.1:${server.address().port}`, "k1", init, options);
  server.close().closeAllConnections();
  assert.ok(keys.every((key) => key === "k1"));
  return [result.status, result.settled, keys.length];
}

test("a response that the checkout loses is retried, and there is one order", async () => {
  const url = `${setting("SERVER_URL")}/api/orders`;
  const headers = { Authorization: "Bearer alice", "Content-Type": "application/json" };
  const body = JSON.stringify({ product_id: "prod_123", quantity: 2 });
  const key = crypto.randomUUID();

  const lossy = { ...headers, "Demo-Lose-Response": "true" };
  assert.equal((await send(url, key, { headers: lossy, body }, { tries: 2 })).settled, false);
  const result = await send(url, key, { headers, body });
  assert.deepEqual([result.status, result.settled, result.replayed], [201, true, true]);
  assert.deepEqual(await (await fetch(url, { headers })).json(), [JSON.parse(result.text)]);
});

test("passing failures are retried with one key", async () => {
  const busy = [409, {}, '{"error":"idempotency_in_progress"}'];
  const busyElsewhere = [
    [409, { "Retry-After": "0" }],
    [409, {}, '{"error":{"code":"idempotency_key_in_use"}}'],
    [409, {}, '{"title":"A request is outstanding for this Idempotency-Key"}'],
  ];
  const failures = ["hang up", [408], [425], [429], [500], [503], busy, ...busyElsewhere];
  for (const outcome of await Promise.all(failures.map((failure) => against([failure])))) {
    assert.deepEqual(outcome, [200, true, 2]);
  }
});

test("final answers and replayed failures are not retried", async () => {
  for (const answer of [[400], [409], [410], [422], [502, { "Idempotent-Replayed": "true" }]]) {
    assert.deepEqual(await against([answer]), [answer[0], true, 1]);
  }
});

test("a refusal that says nothing of an earlier try is not retried, and is not settled", async () => {
  for (const answer of [[401], [403], [424], [400, {}, '{"error":"idempotency_body_unreadable"}']]) {
    assert.deepEqual(await against([answer]), [answer[0], false, 1]);
  }
});

test("after three tries the outcome is open", async () => {
  assert.deepEqual(await against([[500], [502], [503]]), [503, false, 3]);
});

test("Retry-After is waited for, unless it is longer than a minute", async () => {
  const started = performance.now();
  assert.deepEqual(await against([[429, { "Retry-After": "1" }]]), [200, true, 2]);
  assert.ok(performance.now() - started >= 1000);

  for (const value of ["3600", new Date(Date.now() + 3_600_000).toUTCString()]) {
    assert.deepEqual(await against([[429, { "Retry-After": value }]]), [429, false, 1]);
  }
});

test("a try that times out leaves the outcome open", async () => {
  const [status, settled] = await against(["silence"], { tries: 1, timeout: 50 });
  assert.deepEqual([status, settled], [undefined, false]);
});

test("the caller's signal stops the tries", async () => {
  const controller = new AbortController();
  const outcome = await against([[503]], { onTry: () => controller.abort() }, { signal: controller.signal });
  assert.deepEqual(outcome, [503, false, 1]);
});
