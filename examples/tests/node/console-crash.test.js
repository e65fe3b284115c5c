import assert from "node:assert/strict";
import { test } from "node:test";
import { books, confirm, find, follow, link, text, until } from "./console-page.js";

// The shop has died between the receipt of order 1 and its checkpoint.
test("after a crash, resolve offers the step and checks its value", async () => {
  const page = await find("On call", 1);
  assert.match(await text(page), /A try crashed/);
  await follow(page, link(page, "Resolve"));
  assert.equal(await page.locator("[name=step]").inputValue(), "then/receipt");
  assert.equal(await page.locator(".shape").textContent(), "null");
  await confirm(page, { value: '"rc_1"' });
  assert.match(await text(page), /cannot read that value/);
  await confirm(page, { value: "null" });
  await follow(page, link(page, "Resume"));
  assert.doesNotMatch(await text(page), /may have forgotten/);
  await confirm(page);
  await until(page, "Finished");
  assert.deepEqual(await books(1), { state: "paid", charges: 1, refunds: 0, receipts: 1 });
});
