import assert from "node:assert/strict";
import { test } from "node:test";
import { launchChromium, setting } from "./support.js";

test("a page on another origin sends a key, and reads the replay mark and Retry-After", async (t) => {
  const browser = await launchChromium();
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(setting("PAGE_URL"));

  const post = (path, name) =>
    page.evaluate(
      async ([url, name]) => {
        const headers = { "Idempotency-Key": "k1", Authorization: "Bearer alice" };
        return (await fetch(url, { method: "POST", headers })).headers.get(name);
      },
      [setting("SERVER_URL") + path, name],
    );
  assert.equal(await post("/orders", "Idempotent-Replayed"), null);
  assert.equal(await post("/orders", "Idempotent-Replayed"), "true");
  assert.equal(await post("/busy", "Retry-After"), "1");
});
