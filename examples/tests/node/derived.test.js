import assert from "node:assert/strict";
import { test } from "node:test";
import { sample, setting } from "./support.js";

const derivedKey = await sample("derivedKey");
const keyOf = (payload) => derivedKey("acme", payload, 300, 1_798_214_400_000);

test("it gives the published value", async () => {
  const published = "a77e2d9fc03cf1618934d98e53ece23905b558a388b00acf2e30141d643a6a9e";
  assert.equal(await keyOf({ currency: "EUR", amount: 1200, note: undefined }), published);
});

test("nested members count, in any order", async () => {
  const key = await keyOf({ lines: [{ sku: "a", cents: 1 }] });
  assert.equal(await keyOf({ lines: [{ cents: 1, sku: "a" }] }), key);
  assert.notEqual(await keyOf({ lines: [{ sku: "a", cents: 2 }] }), key);
});

test("it agrees with Rust on names, numbers and escapes", async () => {
  for (const { tenant, payload, now, key } of JSON.parse(setting("CASES"))) {
    assert.equal(await derivedKey(tenant, payload, 300, now), key, JSON.stringify(payload));
  }
});
